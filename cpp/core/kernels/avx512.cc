// Sixteen lanes.
#include "core/kernels/levels.h"

#ifdef __x86_64__
MXREC_BEGIN_TARGET("avx512f,avx512dq")
namespace mxrec::avx512 {
namespace {

constexpr const char* kLevel = "avx512";
using Vector = Lanes16;

Lanes4 Sqrt(Lanes4 x) { return _mm_sqrt_ps(x); }
Lanes8 Sqrt(Lanes8 x) { return _mm256_sqrt_ps(x); }
Lanes16 Sqrt(Lanes16 x) { return _mm512_maskz_sqrt_ps(0xffff, x); }
void Stream(float* to, Vector x) { _mm512_stream_ps(to, x); }
void EndStreaming() { _mm_sfence(); }

Vector Widen(const Bfloat16* from) {
  const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  return _mm512_castsi512_ps(
      _mm512_maskz_slli_epi32(0xffff, _mm512_maskz_cvtepu16_epi32(0xffff, halves), 16));
}
void StoreUpperHalves(Bfloat16* to, Vector x) {
  const __m512i upper = _mm512_maskz_srli_epi32(0xffff, _mm512_castps_si512(x), 16);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_maskz_cvtepi32_epi16(0xffff, upper));
}

}  // namespace

#include "core/kernels/level.inc"

}  // namespace mxrec::avx512
MXREC_END_TARGET
#endif

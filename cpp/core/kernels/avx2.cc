// Eight lanes.
#include "core/kernels/levels.h"

#ifdef __x86_64__
MXREC_BEGIN_TARGET("avx2")
namespace mxrec::avx2 {
namespace {

constexpr const char* kLevel = "avx2";
using Vector = Lanes8;

Lanes4 Sqrt(Lanes4 x) { return _mm_sqrt_ps(x); }
Lanes8 Sqrt(Lanes8 x) { return _mm256_sqrt_ps(x); }

void Stream(float* to, Vector x) { _mm256_stream_ps(to, x); }
void EndStreaming() { _mm_sfence(); }

Vector Widen(const Bfloat16* from) {
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}
void StoreUpperHalves(Bfloat16* to, Vector x) {
  const __m256i upper = _mm256_srli_epi32(_mm256_castps_si256(x), 16);
  const __m128i halves =
      _mm_packus_epi32(_mm256_castsi256_si128(upper), _mm256_extracti128_si256(upper, 1));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), halves);
}

}  // namespace

#include "core/kernels/level.inc"

}  // namespace mxrec::avx2
MXREC_END_TARGET
#endif

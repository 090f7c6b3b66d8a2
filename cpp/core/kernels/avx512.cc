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

}  // namespace

#include "core/kernels/level.inc"

}  // namespace mxrec::avx512
MXREC_END_TARGET
#endif

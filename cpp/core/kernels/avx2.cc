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

}  // namespace

#include "core/kernels/level.inc"

}  // namespace mxrec::avx2
MXREC_END_TARGET
#endif

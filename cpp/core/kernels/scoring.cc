// Compiles scoring.inc for each SIMD level. A level sees a vector as groups of four lanes, and has:
//
//   LoadFours(from, stride)   group j is the four floats at from + j * stride
//   ZipLow(a, b)              in each group, a[0] b[0] a[1] b[1]
//   ZipHigh(a, b)             in each group, a[2] b[2] a[3] b[3]
//   AnyAtLeast(a, bound)      whether any lane is
#include "core/kernels/scoring.h"

#include <utility>

#include "core/base/buffer.h"
#include "core/kernels/levels.h"

namespace mxrec {
namespace {

constexpr int64_t kMostTileRows = 64;
constexpr int64_t kFloatsAhead = 1024;

namespace four_lanes {

using Vector = Lanes4;

Vector LoadFours(const float* from, int64_t) { return Vector{from[0], from[1], from[2], from[3]}; }
Vector ZipLow(Vector a, Vector b) { return Vector{a[0], b[0], a[1], b[1]}; }
Vector ZipHigh(Vector a, Vector b) { return Vector{a[2], b[2], a[3], b[3]}; }
bool AnyAtLeast(Vector a, float bound) {
  const auto reached = a >= Vector{bound, bound, bound, bound};
  uint64_t halves[2];
  std::memcpy(halves, &reached, sizeof(halves));
  return (halves[0] | halves[1]) != 0;
}

#include "core/kernels/scoring.inc"

}  // namespace four_lanes

#ifdef __x86_64__
MXREC_BEGIN_TARGET("avx2")
namespace eight_lanes {

using Vector = Lanes8;

Vector LoadFours(const float* from, int64_t stride) {
  const Vector low = _mm256_castps128_ps256(_mm_loadu_ps(from));
  return _mm256_insertf128_ps(low, _mm_loadu_ps(from + stride), 1);
}
Vector ZipLow(Vector a, Vector b) { return _mm256_unpacklo_ps(a, b); }
Vector ZipHigh(Vector a, Vector b) { return _mm256_unpackhi_ps(a, b); }
bool AnyAtLeast(Vector a, float bound) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, _mm256_set1_ps(bound), _CMP_GE_OQ)) != 0;
}

#include "core/kernels/scoring.inc"

}  // namespace eight_lanes
MXREC_END_TARGET

MXREC_BEGIN_TARGET("avx512f,avx512dq")
namespace sixteen_lanes {

using Vector = Lanes16;

Vector LoadFours(const float* from, int64_t stride) {
  Vector all = _mm512_maskz_broadcast_f32x4(0xffff, _mm_loadu_ps(from));
  all = _mm512_mask_broadcast_f32x4(all, 0x00f0, _mm_loadu_ps(from + stride));
  all = _mm512_mask_broadcast_f32x4(all, 0x0f00, _mm_loadu_ps(from + 2 * stride));
  return _mm512_mask_broadcast_f32x4(all, 0xf000, _mm_loadu_ps(from + 3 * stride));
}
Vector ZipLow(Vector a, Vector b) { return _mm512_maskz_unpacklo_ps(0xffff, a, b); }
Vector ZipHigh(Vector a, Vector b) { return _mm512_maskz_unpackhi_ps(0xffff, a, b); }
bool AnyAtLeast(Vector a, float bound) {
  return _mm512_cmp_ps_mask(a, _mm512_set1_ps(bound), _CMP_GE_OQ) != 0;
}

#include "core/kernels/scoring.inc"

}  // namespace sixteen_lanes
MXREC_END_TARGET
#endif

}  // namespace

void ScoreRows(const Scoring& scoring, ScoreSink& sink) {
  const Buffer<float> tile(kMostTileRows * scoring.dim);
#ifdef __x86_64__
  const Kernels* const level = &ActiveKernels();
  if (level == &avx512::kKernels) return sixteen_lanes::Score(scoring, tile.data(), sink);
  if (level == &avx2::kKernels) return eight_lanes::Score(scoring, tile.data(), sink);
#endif
  four_lanes::Score(scoring, tile.data(), sink);
}

}  // namespace mxrec

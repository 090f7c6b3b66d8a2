// Four lanes in the compiler's generic vectors: SSE2 on x86-64, NEON on aarch64.
#include "core/kernels/levels.h"

namespace mxrec::portable {
namespace {

constexpr const char* kLevel = "portable";
using Vector = Lanes4;

Lanes4 Sqrt(Lanes4 x) {
  return Lanes4{std::sqrt(x[0]), std::sqrt(x[1]), std::sqrt(x[2]), std::sqrt(x[3])};
}
void Stream(float* to, Vector x) { std::memcpy(to, &x, sizeof(x)); }
void EndStreaming() {}

Vector Widen(const Bfloat16* from) {
  return Vector{ToFloat(from[0]), ToFloat(from[1]), ToFloat(from[2]), ToFloat(from[3])};
}
void StoreUpperHalves(Bfloat16* to, Vector x) {
  uint32_t bits[4];
  std::memcpy(bits, &x, sizeof(bits));
  for (int lane = 0; lane < 4; ++lane) to[lane] = bits[lane] >> 16;
}

}  // namespace

#include "core/kernels/level.inc"

}  // namespace mxrec::portable

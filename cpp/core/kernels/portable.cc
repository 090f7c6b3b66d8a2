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

}  // namespace

#include "core/kernels/level.inc"

}  // namespace mxrec::portable

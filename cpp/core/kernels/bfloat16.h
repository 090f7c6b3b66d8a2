// bfloat16: the upper half of a float32. It has the same range, and 8 bits of precision.
#pragma once

#include <cstdint>
#include <cstring>

namespace mxrec {

using Bfloat16 = uint16_t;

inline float ToFloat(Bfloat16 value) {
  const uint32_t bits = uint32_t{value} << 16;
  float wide;
  std::memcpy(&wide, &bits, sizeof(wide));
  return wide;
}

// The nearest, or the even one of two. What is finite stays so, and so does a NaN.
inline Bfloat16 Nearest(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof(bits));
  const uint32_t magnitude = bits & 0x7fffffff;
  const uint32_t cut = (bits >> 16) | (magnitude > 0x7f800000 ? 0x40 : 0);
  return magnitude >= 0x7f7f0000 ? cut : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

}  // namespace mxrec

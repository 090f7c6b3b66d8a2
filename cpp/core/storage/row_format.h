// RowFormat: the bytes in which a row and its state are kept, in any tier of the host's.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/kernels/bfloat16.h"

namespace mxrec {

// Some numbers that are kept as bfloat16, and then some that are kept as float32.
struct Packing {
  int64_t halves = 0;
  int64_t floats = 0;

  int64_t size() const { return halves + floats; }
  int64_t bytes() const { return halves * sizeof(Bfloat16) + floats * sizeof(float); }

  void Pack(const float* from, char* to) const {
    Bfloat16* const narrow = reinterpret_cast<Bfloat16*>(to);
    for (int64_t j = 0; j < halves; ++j) narrow[j] = Nearest(from[j]);
    if (floats > 0) std::memcpy(narrow + halves, from + halves, floats * sizeof(float));
  }

  void Unpack(const char* from, float* to) const {
    const Bfloat16* const narrow = reinterpret_cast<const Bfloat16*>(from);
    for (int64_t j = 0; j < halves; ++j) to[j] = ToFloat(narrow[j]);
    if (floats > 0) std::memcpy(to + halves, narrow + halves, floats * sizeof(float));
  }
};

struct RowFormat {
  Packing values;
  Packing state;

  // A record is a row and then its state, which is how they travel between tiers.
  int64_t record_bytes() const { return values.bytes() + state.bytes(); }
};

}  // namespace mxrec

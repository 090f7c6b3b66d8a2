// Bound: the size to which an array of a plan is padded, so that a compiled step can be used again.
#pragma once

#include <algorithm>
#include <cstdint>

namespace mxrec {

// What a user may set in place of a size.
inline constexpr int64_t kUnpadded = -1, kLearned = -2;

// Follows the batches, and changes seldom: it grows at once, with room to spare, and shrinks when a
// run of batches would all have fitted half of it.
class LearnedBound {
 public:
  explicit LearnedBound(double headroom) : headroom_(headroom) {}

  int64_t Fit(int64_t needed) {
    most_ = std::max(most_, needed);
    if (needed > size_) size_ = Roomy(needed);
    if (++batches_ % kRun != 0) return size_;
    if (2 * Roomy(most_) <= size_) size_ = Roomy(most_);
    most_ = 0;
    return size_;
  }

 private:
  static constexpr int64_t kRun = 16, kUnit = 256;

  int64_t Roomy(int64_t needed) const { return (int64_t(needed * headroom_) / kUnit + 1) * kUnit; }

  double headroom_;
  int64_t size_ = kUnit, most_ = 0, batches_ = 0;
};

}  // namespace mxrec

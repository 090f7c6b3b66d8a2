// The sum of each group's gradients.
//
// A part's occurrences are added in the batch's order. A part that a common id has made long is cut
// into runs, which threads sum apart, and the runs' sums are then added in order. The cuts depend
// on the batch alone, so the sums do not depend on the number of threads.
#pragma once

#include <cstdint>
#include <functional>

#include "core/batch/groups.h"

namespace mxrec {

// Gets a row for each group of a part, while those are in the cache. Several threads call it.
using UseSums = std::function<void(int64_t part, const float* sums)>;

// The grouping's sources are rows of `gradient`.
void SumGroups(const Grouping& grouping, const float* gradient, int64_t dim, const UseSums& use);

}  // namespace mxrec

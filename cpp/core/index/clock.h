// The time by which a shard evicts, and what keeps one wrong time from emptying it.
//
// A time over a year past the wall clock is suspect: most likely it is in milliseconds. A job whose
// times are all suspect just has another unit, and is left alone. But once a shard has seen both
// kinds, a suspect time counts as the greatest of the others. So a shard's clock is suspect exactly
// as long as it knows of no other time, and a checkpoint needs to store nothing more.
#pragma once

#include <cstdint>
#include <optional>

#include "core/base/span.h"

namespace mxrec {

// In Unix seconds.
int64_t WallClock();

bool IsSuspect(int64_t time, int64_t wall_clock);

// The one time that stands for those of all ranks: the greatest that is not suspect or, if all are,
// the greatest.
std::optional<int64_t> CommonTime(Span<const int64_t> times, int64_t wall_clock);

// When a lookup happens.
struct Moment {
  // The caller's own time. Once given, it drives eviction.
  std::optional<int64_t> now;
  // In place of this machine's, so that copies of a table agree.
  std::optional<int64_t> wall_clock;
  // Another rank's suspect time, over which `now` was chosen.
  std::optional<int64_t> passed_over = {};
  // If not, the lookup trains the rows that exist, and neither counts, admits nor refreshes an id.
  bool counted = true;

  static Moment Uncounted() { return {{}, {}, {}, false}; }
};

}  // namespace mxrec

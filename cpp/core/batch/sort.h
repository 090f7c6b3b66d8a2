// A stable counting sort of a batch's positions into parts, on all threads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "core/base/buffer.h"
#include "core/base/threads.h"

namespace mxrec {

// choose(begin, end, out) writes the parts of those positions, from 0 to `parts`, which stands for
// no part and is sorted last. Fills `starts`, which has parts + 1 numbers, and the place of each
// position. Calls put(i, place) for each.
template <class Choose, class Put>
void SortIntoParts(int64_t size, int64_t parts, const Choose& choose, int32_t* starts,
                   int32_t* places, const Put& put) {
  // Neighbouring chunks write to the same cache lines, so they are as few as will keep threads
  // busy.
  constexpr int64_t kLeastChunk = 4096, kMostChunks = 128;
  const int64_t chunk =
      std::max(kLeastChunk, size / std::min<int64_t>(4 * Cores(), kMostChunks) + 1);
  const int64_t chunks = (size + chunk - 1) / chunk;
  const int64_t stride = (parts + 16) / 16 * 16;  // No two chunks count in one cache line.
  const Buffer<int32_t> cursors(chunks * stride);

  ParallelRanges(size, chunk, size, [&](int64_t begin, int64_t end) {
    int32_t* const counted = &cursors[begin / chunk * stride];
    std::fill_n(counted, stride, 0);
    choose(begin, end, places + begin);
    for (int64_t i = begin; i < end; ++i) ++counted[places[i]];
  });

  int32_t start = 0;
  for (int64_t part = 0; part <= parts; ++part) {
    starts[part] = start;
    for (int64_t c = 0; c < chunks; ++c) start += std::exchange(cursors[c * stride + part], start);
  }

  ParallelRanges(size, chunk, size, [&](int64_t begin, int64_t end) {
    int32_t* const next = &cursors[begin / chunk * stride];
    const Put own = put;  // A copy, whose captures can stay in registers.
    for (int64_t i = begin; i < end; ++i) own(i, places[i] = next[places[i]]++);
  });
}

}  // namespace mxrec

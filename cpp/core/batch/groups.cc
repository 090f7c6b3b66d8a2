#include "core/batch/groups.h"

#include <algorithm>
#include <cstring>

#include "core/base/cpu.h"
#include "core/base/error.h"
#include "core/base/hash.h"
#include "core/batch/sort.h"
#include "core/kernels/kernels.h"

namespace mxrec {
namespace {

constexpr int64_t kIdsPerPart = 2048;
constexpr int64_t kMostParts = 1024;
constexpr int64_t kElementsAhead = 16;

}  // namespace

void Batch::Check() const {
  Require(ids.size <= kMostBatchIds, "a batch holds at most ", kMostBatchIds, " ids, got ",
          ids.size);
  Require(counts.empty() || counts.size == ids.size, "got ", counts.size, " counts for ", ids.size,
          " ids");
  int64_t bits = 0;
  for (const int64_t count : counts) bits |= count;
  Require(bits >= 0 && bits <= kMostBatchIds, "counts must be from 0 to ", kMostBatchIds);
}

int64_t Grouping::Parts(int64_t ids, int64_t owners) {
  // A batch that is worth a second thread has a few parts, however small.
  const int64_t parts = std::max(ids / kIdsPerPart, std::min<int64_t>(2 * ids / kIdsPerPart, 4));
  return std::max<int64_t>(std::min(parts, kMostParts) / owners, 1) * owners;
}

Grouping Grouping::In(int32_t* memory, int64_t ids, int64_t parts) {
  int32_t* sources = memory + 2 * parts + 1;
  return {parts, memory, memory + parts + 1, sources, sources + ids};
}

Groups::Groups(const Batch& batch, const Grouping& grouping, int64_t owners)
    : batch_(batch),
      grouping_(grouping),
      ids_(batch.ids.size),
      counts_(batch.ids.size),
      places_(batch.ids.size),
      spread_(batch.ids.size) {
  const int64_t size = batch_.ids.size;
  const auto choose = [&](int64_t begin, int64_t end, int32_t* parts) {
    ChooseParts(begin, end, owners, parts);
  };
  const auto put = [ids = batch_.ids.data, sorted = ids_.data(), sources = grouping_.sources](
                       int64_t i, int32_t place) {
    // There are more parts than the hardware can follow streams.
    PrefetchElement(sorted, place + kElementsAhead);
    PrefetchElement(sources, place + kElementsAhead);
    sorted[place] = ids[i];
    sources[place] = static_cast<int32_t>(i);
  };
  SortIntoParts(size, grouping_.parts, choose, grouping_.starts, places_.data(), put);
  std::fill(&spread_[grouping_.starts[grouping_.parts]], &spread_[size], kPadding);
}

// The padding is one more part at the end.
void Groups::ChooseParts(int64_t begin, int64_t end, int64_t owners, int32_t* parts) const {
  const Span<const int64_t> ids(batch_.ids.data + begin, end - begin);
  const int64_t run = grouping_.parts / owners;
  if (run == 1) {
    std::fill_n(parts, ids.size, 0);
  } else {
    ActiveKernels().scale_hashes(ids, run, parts);
  }
  if ((owners & (owners - 1)) != 0) {
    for (int64_t i = 0; i < ids.size; ++i) {
      const int64_t rest = ids[i] % owners;
      parts[i] += (rest < 0 ? rest + owners : rest) * run;
    }
  } else if (owners > 1) {  // The same, with no division.
    for (int64_t i = 0; i < ids.size; ++i) parts[i] += (ids[i] & (owners - 1)) * run;
  }
  if (!batch_.HasPadding()) return;
  const Batch batch = batch_;
  const int32_t last = static_cast<int32_t>(grouping_.parts);
  for (int64_t i = 0; i < ids.size; ++i) parts[i] = batch.IsPadding(begin + i) ? last : parts[i];
}

template <class Weigh>
int32_t Groups::FormGroups(int64_t start, int64_t size, const Weigh& weigh) {
  int64_t* const ids = &ids_[start];
  int64_t* const counts = &counts_[start];
  int32_t* const inverse = grouping_.inverse + start;

  // Open addressing at a load of a half at most; an entry is a group, or all ones.
  const uint64_t mask = (uint64_t{4} << (63 - __builtin_clzll(size | 1))) - 1;
  const Buffer<uint32_t> buffer(mask + 1);
  uint32_t* const table = buffer.data();
  std::memset(table, -1, (mask + 1) * sizeof(uint32_t));
  std::fill_n(counts, size, 0);

  // Whether an id is new cannot be predicted, so each is first written down as the next group, and
  // no branch depends on the answer.
  uint32_t groups = 0;
  for (int64_t i = 0; i < size; ++i) {
    const int64_t id = ids[i];
    ids[groups] = id;
    uint64_t at = QuickMix(id) & mask;
    // All ones wrap round to the next group. GCC would compile std::min to a branch.
    const auto or_next = [groups](uint32_t entry) {
      return entry + ((groups + 1) & -(entry >> 31));
    };
    uint32_t group;
    while (group = or_next(table[at]), ids[group] != id) at = (at + 1) & mask;
    inverse[i] = table[at] = group;
    groups += group == groups;
    counts[group] += weigh(i);
  }
  return groups;
}

Span<const int64_t> Groups::Form(int64_t part) {
  const int64_t start = grouping_.starts[part];
  const int64_t size = grouping_.starts[part + 1] - start;
  const auto given = [counts = batch_.counts, sources = grouping_.sources + start](int64_t i) {
    return counts[sources[i]];
  };
  grouping_.sizes[part] = batch_.counts.empty() ? FormGroups(start, size, [](int64_t) { return 1; })
                                                : FormGroups(start, size, given);
  return {&ids_[start], grouping_.sizes[part]};
}

void Groups::FindFirsts(int64_t part, int32_t* positions) const {
  const int64_t start = grouping_.starts[part];
  for (int64_t i = grouping_.starts[part + 1]; i-- > start;) {
    positions[start + grouping_.inverse[i]] = grouping_.sources[i];
  }
}

void Groups::Spread(int64_t part, const int32_t* group_values) {
  const int64_t start = grouping_.starts[part];
  const int64_t end = grouping_.starts[part + 1];
  for (int64_t i = start; i < end; ++i) spread_[i] = group_values[start + grouping_.inverse[i]];
}

void Groups::Unsort(int64_t begin, int64_t end, int32_t* values) const {
  const int32_t* const spread = spread_.data();
  const int32_t* const places = places_.data();
  for (int64_t i = begin; i < end; ++i) {
    PrefetchElement(spread, places[i] + kElementsAhead);
    values[i - begin] = spread[places[i]];
  }
}

}  // namespace mxrec

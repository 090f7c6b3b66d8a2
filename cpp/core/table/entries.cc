#include "core/table/entries.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "core/base/threads.h"

namespace mxrec {
namespace {

// Makes each entry from 1 up to `used` a group of its own, in parts of equal size.
void GroupOneByOne(const Grouping& grouping, int64_t used) {
  const int64_t groups = used - kAbsentEntry;
  for (int64_t part = 0; part <= grouping.parts; ++part) {
    grouping.starts[part] = static_cast<int32_t>(groups * part / grouping.parts);
  }
  for (int64_t part = 0; part < grouping.parts; ++part) {
    const int32_t start = grouping.starts[part];
    grouping.sizes[part] = grouping.starts[part + 1] - start;
    for (int32_t i = 0; i < grouping.sizes[part]; ++i) {
      grouping.sources[start + i] = start + i + kAbsentEntry;
      grouping.members[start + i] = i;
    }
  }
}

}  // namespace

Entries::Entries(Plan& plan) : plan_(plan), used_(kFixedEntries) {
  const Ticket& ticket = plan.ticket();
  for (int64_t part = 0; part < ticket.grouping.parts; ++part) {
    const int32_t* slots = ticket.slots + ticket.grouping.starts[part];
    const int32_t groups = ticket.grouping.sizes[part];
    used_ += groups - std::count(slots, slots + groups, kAbsent);
  }
}

Ticket Entries::Write(int32_t* members, int64_t size, int32_t* memory) {
  const Ticket& from = plan_.ticket();
  const Ticket to = Ticket::In(memory, size);
  *to.header = {from.header->shard, from.header->epoch, size, size};
  GroupOneByOne(to.grouping, used_);
  to.slots[0] = kAbsent;
  to.generations[0] = 0;

  // Each position first gets the number of its group, from 0 with no gaps.
  const int64_t ids = from.header->ids, parts = from.grouping.parts;
  std::vector<int32_t> firsts(parts + 1);
  std::partial_sum(from.grouping.sizes, from.grouping.sizes + parts, firsts.begin() + 1);
  const Buffer<int32_t> numbers(ids);
  ParallelFor(parts, ids, [&](int64_t part) {
    std::iota(&numbers[from.grouping.starts[part]],
              &numbers[from.grouping.starts[part] + from.grouping.sizes[part]], firsts[part]);
    plan_.groups_.Spread(part, numbers.data());
  });
  ParallelRanges(ids, 4096, ids, [&](int64_t begin, int64_t end) {
    plan_.groups_.Unsort(begin, end, members + begin);
  });

  // Holes and absent ids have their entries from the start. This loop has no branch to mispredict.
  constexpr int32_t kUnseen = -1;
  const Buffer<int32_t> buffer(firsts.back() - kHole);
  int32_t* const entry_of = &buffer[-kHole];
  entry_of[kHole] = kHoleEntry;
  const auto for_groups = [&](const auto& visit) {
    ParallelFor(parts, ids, [&](int64_t part) {
      for (int32_t i = 0; i < from.grouping.sizes[part]; ++i) {
        visit(from.grouping.starts[part] + i, entry_of[firsts[part] + i]);
      }
    });
  };
  for_groups([&](int32_t group, int32_t& entry) {
    entry = from.slots[group] == kAbsent ? kAbsentEntry : kUnseen;
  });
  int32_t next = kFixedEntries;
  for (int64_t i = 0; i < ids; ++i) {
    int32_t& entry = entry_of[members[i]];
    const int32_t unseen = entry == kUnseen;
    members[i] = entry += unseen * (next - kUnseen);
    next += unseen;
  }
  for_groups([&](int32_t group, int32_t entry) {
    if (entry == kAbsentEntry) return;
    to.slots[entry - kAbsentEntry] = from.slots[group];
    to.generations[entry - kAbsentEntry] = from.generations[group];
  });
  return to;
}

}  // namespace mxrec

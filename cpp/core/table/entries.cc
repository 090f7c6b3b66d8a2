#include "core/table/entries.h"

#include <algorithm>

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

Entries::Entries(Plan& plan) : plan_(plan), firsts_{kFixedEntries} {
  const Ticket& ticket = plan.ticket();
  for (int64_t part = 0; part < ticket.grouping.parts; ++part) {
    const int32_t* slots = ticket.slots + ticket.grouping.starts[part];
    const int32_t groups = ticket.grouping.sizes[part];
    firsts_.push_back(firsts_.back() + groups - std::count(slots, slots + groups, kAbsent));
  }
}

Ticket Entries::Write(int32_t* members, int64_t size, int32_t* memory) {
  const Ticket& from = plan_.ticket();
  const Ticket to = Ticket::In(memory, size);
  *to.header = {from.header->shard, from.header->epoch, size, size};
  GroupOneByOne(to.grouping, used());
  to.slots[0] = kAbsent;
  to.generations[0] = 0;

  const int64_t ids = from.header->ids;
  const Buffer<int32_t> entry_of_group(ids);
  ParallelFor(from.grouping.parts, ids, [&](int64_t part) {
    const int64_t start = from.grouping.starts[part];
    int32_t next = firsts_[part];
    for (int64_t group = start; group < start + from.grouping.sizes[part]; ++group) {
      entry_of_group[group] = from.slots[group] == kAbsent ? kAbsentEntry : next;
      if (from.slots[group] == kAbsent) continue;
      to.slots[next - kAbsentEntry] = from.slots[group];
      to.generations[next++ - kAbsentEntry] = from.generations[group];
    }
    plan_.groups_.Spread(part, entry_of_group.data());
  });
  ParallelRanges(ids, 4096, ids, [&](int64_t begin, int64_t end) {
    plan_.groups_.Unsort(begin, end, members + begin);
    std::replace(members + begin, members + end, kHole, kHoleEntry);
  });
  return to;
}

}  // namespace mxrec

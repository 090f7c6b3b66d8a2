#include "core/index/index.h"

#include <algorithm>
#include <atomic>

#include "core/base/error.h"
#include "core/base/threads.h"

namespace mxrec {
namespace {

int64_t WaitingCapacity(const IndexOptions& options) {
  return options.counts_ids() ? options.admission_capacity : 0;
}

uint32_t Saturate(int64_t count) { return std::min<int64_t>(count, UINT32_MAX); }

}  // namespace

// An id without a row whose count has reached the threshold.
struct Index::Candidate {
  int32_t group;
  int32_t waiting_slot;
  int64_t count;
};

struct alignas(kCacheLine) Index::PartResult {
  int64_t lookups = 0;
  int64_t hits = 0;
  int64_t rejected = 0;
  int64_t rows_read = 0;
  std::vector<Candidate> candidates;
  std::vector<WaitingRecord> newcomers;

  void Add(const PartResult& part) {
    lookups += part.lookups;
    hits += part.hits;
    rejected += part.rejected;
    rows_read += part.rows_read;
    Append(candidates, part.candidates);
    Append(newcomers, part.newcomers);
  }
};

Index::Index(const IndexOptions& options)
    : options_(options), rows_(options.capacity), waiting_(WaitingCapacity(options)) {}

int64_t Index::Bytes(const IndexOptions& options) {
  return IdMap<RowRecord>::Bytes(options.capacity) + WaitingMap::Bytes(WaitingCapacity(options));
}

Fresh Index::Resolve(Groups& groups, const Moment& moment, const Ticket& ticket) {
  const int64_t parts = ticket.grouping.parts;
  const int64_t size = groups.batch_size();

  // Probing changes records, so a lookup that might be refused has to find that out beforehand.
  const bool may_refuse = options_.on_full == OnFull::kError && size > rows_.room();
  if (may_refuse) {
    std::atomic<int64_t> deserving{0};
    ParallelFor(parts, size, [&](int64_t part) {
      groups.Form(part);
      deserving += CountDeserving(groups, part);
    });
    RequireRoom(deserving);
  }

  const Timing timing = Advance(moment);
  const int64_t time = timing.time;
  ++counters_.tick;
  std::vector<PartResult> results(parts);
  ParallelFor(parts, size, [&](int64_t part) {
    if (!may_refuse) groups.Form(part);
    Probe(groups, part, time, ticket, results[part]);
    if (results[part].candidates.empty()) groups.Spread(part, ticket.slots);
  });

  PartResult all;
  for (const PartResult& result : results) all.Add(result);
  Fresh fresh = Admit(groups, time, ticket, all);
  ParallelFor(parts, all.candidates.empty() ? 0 : size, [&](int64_t part) {
    if (!results[part].candidates.empty()) groups.Spread(part, ticket.slots);
  });

  counters_.lookups += all.lookups;
  counters_.hits += all.hits;
  counters_.rejected += all.rejected;
  counters_.overflowed += fresh.overflowed;
  counters_.admitted += fresh.ids.size();
  ticket.header->epoch = epoch_;
  fresh.suspect_time = timing.suspect;
  return fresh;
}

void Index::RequireRoom(int64_t new_ids) const {
  if (new_ids <= rows_.room()) return;
  Fail(Code::kResourceExhausted, "it is full: ", new_ids, " new ids need rows, and ", rows_.room(),
       " of its ", rows_.capacity(), " are free; raise device_vocabulary_size or evict rows");
}

int64_t Index::CountDeserving(const Groups& groups, int64_t part) const {
  const int64_t start = groups.grouping().starts[part];
  const Span<const int64_t> ids(groups.ids() + start, groups.grouping().sizes[part]);
  int64_t deserving = 0;
  rows_.FindEach(ids, [&](int64_t i, int32_t slot) {
    if (slot != kAbsent) return;
    const int32_t waiting_slot = waiting_.Find(ids[i]);
    const int64_t before = waiting_slot == kAbsent ? 0 : waiting_[waiting_slot].count;
    deserving += before + groups.counts()[start + i] >= options_.min_used_times;
  });
  return deserving;
}

// Touches the rows of one part and counts its other ids. Only the maps' records change.
void Index::Probe(const Groups& groups, int64_t part, int64_t time, const Ticket& ticket,
                  PartResult& result) {
  const int32_t start = ticket.grouping.starts[part];
  const Span<const int64_t> ids(groups.ids() + start, ticket.grouping.sizes[part]);
  const int64_t* const counts = groups.counts();
  const int64_t tick = counters_.tick;
  std::vector<int64_t> missing_ids;
  std::vector<int32_t> missing_groups;
  int64_t hits = 0;
  rows_.FindEach(ids, [&](int64_t i, int32_t slot) {
    const int32_t group = start + static_cast<int32_t>(i);
    ticket.slots[group] = slot;
    if (slot == kAbsent) {
      missing_ids.push_back(ids[i]);
      missing_groups.push_back(group);
      return;
    }
    RowRecord& row = rows_[slot];
    row.time = std::max(row.time, time);
    row.tick = tick;
    row.count = Saturate(row.count + counts[group]);
    row.changed = 1;
    ticket.generations[group] = row.generation;
    hits += counts[group];
  });
  result.lookups = result.hits = hits;
  result.rows_read = ids.size - missing_ids.size();

  const auto count = [&](int64_t i, int32_t waiting_slot) {
    const int32_t group = missing_groups[i];
    const int64_t total =
        counts[group] + (waiting_slot == kAbsent ? 0 : waiting_[waiting_slot].count);
    result.lookups += counts[group];
    if (waiting_slot != kAbsent) waiting_[waiting_slot].Set(total, tick);
    if (total >= options_.min_used_times) {
      result.candidates.push_back({group, waiting_slot, total});
      return;
    }
    result.rejected += counts[group];
    if (waiting_slot == kAbsent) {
      result.newcomers.push_back(WaitingRecord::Of(missing_ids[i], total, tick));
    }
  };
  if (options_.counts_ids()) {
    waiting_.FindEach(missing_ids, count);
  } else {
    for (size_t i = 0; i < missing_ids.size(); ++i) count(i, kAbsent);
  }
}

// Gives the candidates rows, or those that came first if there are too few. The rest keep waiting.
Fresh Index::Admit(const Groups& groups, int64_t time, const Ticket& ticket, PartResult& all) {
  std::vector<Candidate>& candidates = all.candidates;
  const int64_t wanted = candidates.size();
  if (wanted > rows_.room() && options_.replaces()) {
    Replace(wanted - rows_.room(), rows_.size() - all.rows_read);
  }
  const int64_t admitted = std::min(wanted, rows_.room());
  if (admitted > 0 && admitted < wanted) {
    const int32_t* firsts = groups.first_positions();
    std::nth_element(
        candidates.begin(), candidates.begin() + admitted, candidates.end(),
        [&](const auto& a, const auto& b) { return firsts[a.group] < firsts[b.group]; });
  }

  Fresh fresh{std::vector<int64_t>(admitted), std::vector<int32_t>(admitted), counters_.admitted};
  for (int64_t i = 0; i < wanted; ++i) {
    const auto [group, waiting_slot, count] = candidates[i];
    if (i < admitted) {
      fresh.ids[i] = groups.ids()[group];
      if (waiting_slot != kAbsent) waiting_.Erase(waiting_slot);
    } else {
      fresh.overflowed += groups.counts()[group];
      if (options_.counts_ids() && waiting_slot == kAbsent) {
        all.newcomers.push_back(WaitingRecord::Of(groups.ids()[group], count, counters_.tick));
      }
    }
  }
  Remember(std::move(all.newcomers), counters_.tick, counters_.waiting_hand, waiting_);

  // Last, as an allocation that failed after this would leave ids with their slots' old rows.
  for (int64_t i = 0; i < admitted; ++i) {
    if (i + 16 < admitted) rows_.PrefetchHome(fresh.ids[i + 16]);
    const int32_t group = candidates[i].group;
    RowRecord& row = rows_[fresh.slots[i] = ticket.slots[group] = rows_.Insert(fresh.ids[i])];
    row.time = time;
    row.tick = counters_.tick;
    row.count = Saturate(candidates[i].count);
    ticket.generations[group] = row.generation;
  }
  return fresh;
}

void Index::Find(const Batch& batch, int64_t begin, int64_t end, int32_t* slots) const {
  rows_.FindEach({batch.ids.data + begin, end - begin},
                 [slots](int64_t i, int32_t slot) { slots[i] = slot; });
  if (!batch.HasHoles()) return;
  for (int64_t i = begin; i < end; ++i) {
    if (batch.IsHole(i)) slots[i - begin] = kHole;
  }
}

void Index::Redeem(const Ticket& ticket, int64_t part, int32_t* slots) {
  const int64_t start = ticket.grouping.starts[part];
  const int64_t size = ticket.grouping.sizes[part];
  std::copy_n(ticket.slots + start, size, slots);
  if (ticket.header->epoch == epoch_) return;
  for (int64_t i = 0; i < size; ++i) {
    if (slots[i] == kAbsent) continue;
    RowRecord& row = rows_[slots[i]];
    if (static_cast<int32_t>(row.generation) == ticket.generations[start + i]) {
      row.changed = 1;
    } else {
      slots[i] = kAbsent;
    }
  }
}

Fresh Index::Claim(Span<const int64_t> ids, int32_t* slots) {
  if (ids.size > rows_.room()) {
    std::vector<int64_t> missing;
    rows_.FindEach(ids, [&](int64_t i, int32_t slot) {
      if (slot == kAbsent) missing.push_back(ids[i]);
    });
    std::sort(missing.begin(), missing.end());
    RequireRoom(std::unique(missing.begin(), missing.end()) - missing.begin());
  }
  const int64_t time = Clock();
  Fresh fresh;
  fresh.ids.reserve(std::min(ids.size, rows_.room()));
  fresh.slots.reserve(fresh.ids.capacity());
  rows_.FindEach(ids, [&](int64_t i, int32_t slot) {
    if (slot == kAbsent) {
      slot = rows_.Insert(ids[i]);
      rows_[slot].time = time;
      rows_[slot].count = 0;
      fresh.ids.push_back(ids[i]);
      fresh.slots.push_back(slot);
    }
    RowRecord& row = rows_[slots[i] = slot];
    row.time = std::max(row.time, time);
    row.tick = counters_.tick;
    row.changed = 1;
  });
  RemoveWaiting(fresh.ids);
  return fresh;
}

void Index::EvictRows(Span<const int32_t> slots) {
  rows_.EraseEach(slots);
  counters_.evicted += slots.size;
  epoch_ += slots.size;
}

void Index::RemoveRows(Span<const int64_t> ids) {
  rows_.Remove(ids);
  ++epoch_;
}

void Index::RemoveWaiting(Span<const int64_t> ids) { waiting_.Remove(ids); }

void Index::Clear() {
  rows_.Clear();
  waiting_.Clear();
  dates_again_ = false;
  ++epoch_;
}

int64_t Index::Evict(std::optional<int64_t> now) {
  if (options_.max_cold_secs == 0) return 0;
  const int64_t time = now ? *now : Clock();
  const int64_t before = rows_.size();
  std::vector<int32_t> cold;
  rows_.ForLiveSlots([&](const std::vector<int32_t>& slots) {
    cold.clear();
    for (const int32_t slot : slots) {
      const RowRecord& row = rows_[slot];
      if (time > row.time && uint64_t(time) - row.time > options_.max_cold_secs)
        cold.push_back(slot);
    }
    EvictRows(cold);
  });
  return before - rows_.size();
}

void Index::MarkChanges() {
  rows_.MarkChanges();
  waiting_.MarkChanges();
  ++epoch_;
}

}  // namespace mxrec

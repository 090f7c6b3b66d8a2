// Index::Resolve: how the ids of a training lookup find their slots, or come by them.
//
// A batch's parts and the maps' buckets are both in order of hash, so each part is also a stripe.
#include <algorithm>
#include <atomic>

#include "core/base/error.h"
#include "core/base/threads.h"
#include "core/index/index.h"

namespace mxrec {
namespace {

uint32_t Saturate(int64_t count) { return std::min<int64_t>(count, UINT32_MAX); }

}  // namespace

// An id without a row whose count has reached the threshold.
struct Index::Candidate {
  int64_t id;
  int64_t count;
  int32_t group;
  int32_t waiting_slot;
  int32_t rank;  // Its place among the lookup's fresh ids, less its part's `first_rank`.
};

// A lookup's distinct ids, as far as they will need room.
struct Index::Demand {
  std::atomic<int64_t> unpinned_rows{0};
  std::atomic<int64_t> deserving{0};  // Of a row that they lack.
  std::atomic<int64_t> newcomers{0};  // With neither a row nor a count.
};

// What the probes have found, by part.
struct Index::Probed {
  explicit Probed(int64_t parts) : candidates(parts), newcomers(parts) {}

  Stripes<Candidate> candidates;
  Stripes<WaitingRecord> newcomers;
  std::vector<int64_t> first_ranks;
  std::atomic<int64_t> lookups{0}, hits{0}, rejected{0};
  std::atomic<int64_t> unpinned_rows_read{0};
};

Turnover Index::Resolve(Groups& groups, const Moment& moment, const Ticket& ticket) {
  const int64_t parts = ticket.grouping.parts;
  const int64_t size = groups.batch_size();

  // Probing changes records, so a lookup that might be refused has to find that out beforehand.
  const bool may_refuse = !SurelyFits(size);
  if (may_refuse) {
    Demand demand;
    ParallelFor(parts, size, [&](int64_t part) {
      groups.Form(part);
      CountDemand(groups, part, demand);
    });
    RequireFit(demand);
  }

  const Timing timing = Advance(moment);
  const int64_t time = timing.time;
  ++counters_.tick;
  Probed probed(parts);
  std::vector<uint8_t> unsettled(parts);
  ParallelFor(parts, size, [&](int64_t part) {
    if (!may_refuse) groups.Form(part);
    Probe(groups, part, time, ticket, probed);
    unsettled[part] = !probed.candidates[part].empty();
    if (!unsettled[part]) groups.Spread(part, ticket.slots);
  });

  Turnover turnover = Admit(groups, time, ticket, probed);
  if (std::count(unsettled.begin(), unsettled.end(), 1) > 0) {
    ParallelFor(parts, size, [&](int64_t part) {
      if (unsettled[part]) groups.Spread(part, ticket.slots);
    });
  }

  counters_.lookups += probed.lookups;
  counters_.hits += probed.hits;
  counters_.rejected += probed.rejected;
  counters_.overflowed += turnover.overflowed;
  counters_.admitted += turnover.ids.size();
  ticket.header->epoch = epoch_;
  turnover.suspect_time = timing.suspect;
  return turnover;
}

// Whether a batch of this size has room and memory even if all its ids are new.
bool Index::SurelyFits(int64_t ids) {
  if (options_.on_full.refuses && ids > rows_.room()) return false;
  if (options_.most_in_flight > 0 && pins_.rows() + ids > options_.most_in_flight) return false;
  try {
    ExpectRows(ids);
    waiting_.Expect(ids);
    return true;
  } catch (const Error&) {
    return false;
  }
}

void Index::CountDemand(const Groups& groups, int64_t part, Demand& demand) const {
  const int64_t start = groups.grouping().starts[part];
  const Span<const int64_t> ids(groups.ids() + start, groups.grouping().sizes[part]);
  int64_t unpinned_rows = 0, deserving = 0, newcomers = 0;
  rows_.FindEach(ids, [&](int64_t i, int32_t slot) {
    if (slot != kAbsent) {
      unpinned_rows += !pins_.Holds(slot);
      return;
    }
    const int32_t waiting_slot = waiting_.Find(ids[i]);
    const int64_t before = waiting_slot == kAbsent ? 0 : waiting_[waiting_slot].count;
    deserving += before + groups.counts()[start + i] >= options_.min_used_times;
    newcomers += waiting_slot == kAbsent;
  });
  demand.unpinned_rows += unpinned_rows;
  demand.deserving += deserving;
  demand.newcomers += newcomers;
}

void Index::RequireFit(const Demand& demand) {
  if (options_.on_full.refuses) RequireRoom(demand.deserving);
  const int64_t held = pins_.rows() + demand.unpinned_rows;
  const int64_t room = options_.on_full.score == nullptr ? rows_.room() : rows_.capacity() - held;
  const int64_t in_flight = held + std::min<int64_t>(demand.deserving, room);
  if (options_.most_in_flight > 0 && in_flight > options_.most_in_flight) {
    Fail(Code::kResourceExhausted, "the steps in flight need ", in_flight,
         " rows at once, and its top tier holds ", options_.most_in_flight,
         "; raise device_vocabulary_size to at least ", in_flight * options_.shards);
  }
  ExpectRows(demand.deserving);
  waiting_.Expect(demand.newcomers);
}

// Touches the rows of one part and counts its other ids. Only the maps' records change.
void Index::Probe(const Groups& groups, int64_t part, int64_t time, const Ticket& ticket,
                  Probed& probed) {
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
  int64_t unpinned = ids.size - missing_ids.size();
  if (pins_.rows() > 0) {
    unpinned -= std::count_if(ticket.slots + start, ticket.slots + start + ids.size,
                              [&](int32_t slot) { return slot != kAbsent && pins_.Holds(slot); });
  }

  std::vector<Candidate> candidates;
  std::vector<WaitingRecord> newcomers;
  candidates.reserve(missing_ids.size());
  int64_t misses = 0, rejected = 0;
  const auto count = [&](int64_t i, int32_t waiting_slot) {
    const int32_t group = missing_groups[i];
    const int64_t total =
        counts[group] + (waiting_slot == kAbsent ? 0 : waiting_[waiting_slot].count);
    misses += counts[group];
    if (waiting_slot != kAbsent) waiting_[waiting_slot].Set(total, tick);
    if (total >= options_.min_used_times) {
      const int32_t rank = static_cast<int32_t>(candidates.size());
      candidates.push_back({missing_ids[i], total, group, waiting_slot, rank});
      return;
    }
    rejected += counts[group];
    if (waiting_slot == kAbsent)
      newcomers.push_back(WaitingRecord::Of(missing_ids[i], total, tick));
  };
  if (options_.counts_ids()) {
    waiting_.FindEach(missing_ids, count);
  } else {
    for (size_t i = 0; i < missing_ids.size(); ++i) count(i, kAbsent);
  }
  probed.candidates[part] = std::move(candidates);
  probed.newcomers[part] = std::move(newcomers);
  probed.lookups += hits + misses;
  probed.hits += hits;
  probed.rejected += rejected;
  probed.unpinned_rows_read += unpinned;
}

// Gives the candidates rows, or those that came first if there are too few. The rest keep waiting.
Turnover Index::Admit(const Groups& groups, int64_t time, const Ticket& ticket, Probed& probed) {
  const Stripes<Candidate>& candidates = probed.candidates;
  probed.first_ranks = Offsets(candidates);
  const int64_t wanted = probed.first_ranks.back();
  Turnover turnover;
  turnover.first_ordinal = counters_.admitted;
  if (wanted > rows_.room() && options_.on_full.score != nullptr) {
    Replace(wanted - rows_.room(), rows_.size() - pins_.rows() - probed.unpinned_rows_read,
            turnover);
  }
  const int64_t admitted = std::min(wanted, rows_.room());
  if (admitted < wanted) turnover.overflowed = TurnAway(groups, admitted, probed);
  turnover.ids.resize(admitted);
  turnover.slots.resize(admitted);

  if (options_.counts_ids()) {
    Stripes<int32_t> done_waiting(candidates.size());
    ParallelFor(candidates.size(), admitted, [&](int64_t part) {
      for (const Candidate& candidate : candidates[part]) {
        if (candidate.waiting_slot != kAbsent) done_waiting[part].push_back(candidate.waiting_slot);
      }
    });
    waiting_.EraseAll(waiting_.all_buckets(), done_waiting);
    Remember(std::move(probed.newcomers), counters_.tick, counters_.waiting_hand, waiting_);
  }

  // Last, as an allocation that failed after this would leave ids with their slots' old rows.
  rows_.InsertAll(candidates, [&](int64_t part, int64_t i, int32_t slot) {
    const Candidate& candidate = candidates[part][i];
    const int64_t rank = probed.first_ranks[part] + candidate.rank;
    turnover.ids[rank] = candidate.id;
    turnover.slots[rank] = ticket.slots[candidate.group] = slot;
    RowRecord& row = rows_[slot];
    row.time = time;
    row.tick = counters_.tick;
    row.count = Saturate(candidate.count);
    ticket.generations[candidate.group] = row.generation;
  });
  return turnover;
}

// Leaves only the `room` candidates that came first, and gives the occurrences of the others.
int64_t Index::TurnAway(const Groups& groups, int64_t room, Probed& probed) const {
  const int64_t wanted = probed.first_ranks.back();
  if (room > 0) {  // On one thread, but only in the lookup that takes the last free rows.
    std::vector<Candidate*> all;
    for (std::vector<Candidate>& some : probed.candidates) {
      for (Candidate& candidate : some) all.push_back(&candidate);
    }
    const Buffer<int32_t> firsts(groups.batch_size());
    ParallelFor(groups.grouping().parts, groups.batch_size(),
                [&](int64_t part) { groups.FindFirsts(part, firsts.data()); });
    std::nth_element(all.begin(), all.begin() + room, all.end(), [&](const auto* a, const auto* b) {
      return firsts[a->group] < firsts[b->group];
    });
    for (int64_t rank = 0; rank < wanted; ++rank) all[rank]->rank = static_cast<int32_t>(rank);
  }
  std::fill(probed.first_ranks.begin(), probed.first_ranks.end(), 0);

  std::atomic<int64_t> overflowed{0};
  ParallelFor(probed.candidates.size(), wanted, [&](int64_t part) {
    std::vector<Candidate> kept;
    int64_t occurrences = 0;
    for (const Candidate& candidate : probed.candidates[part]) {
      if (candidate.rank < room) {
        kept.push_back(candidate);
        continue;
      }
      occurrences += groups.counts()[candidate.group];
      if (options_.counts_ids() && candidate.waiting_slot == kAbsent) {
        probed.newcomers[part].push_back(
            WaitingRecord::Of(candidate.id, candidate.count, counters_.tick));
      }
    }
    probed.candidates[part] = std::move(kept);
    overflowed += occurrences;
  });
  return overflowed;
}

}  // namespace mxrec

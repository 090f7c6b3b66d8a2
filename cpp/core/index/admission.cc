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
struct Index::QualifiedId {
  int64_t id;
  int64_t count;
  int32_t group;
  int32_t candidate_slot;
  int32_t rank;  // Its place among the lookup's fresh ids, less its part's `first_rank`.
};

// A lookup's distinct ids, as far as they will need room.
struct Index::Demand {
  std::atomic<int64_t> ids{0};
  std::atomic<int64_t> unpinned_rows{0};
  std::atomic<int64_t> deserving{0};  // Of a row that they lack.
  std::atomic<int64_t> newcomers{0};  // With neither a row nor a count.
};

// What the probes have found, by part.
struct Index::Probed {
  explicit Probed(int64_t parts) : qualified(parts), newcomers(parts) {}

  Stripes<QualifiedId> qualified;
  Stripes<CandidateRecord> newcomers;
  std::vector<int64_t> first_ranks;
  std::atomic<int64_t> lookups{0}, hits{0}, rejected{0};
  std::atomic<int64_t> unpinned_rows_read{0};
};

Turnover Index::Resolve(Groups& groups, const Moment& moment, const LookupContext& context) {
  const int64_t parts = context.grouping.parts;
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
    Probe(groups, part, time, context, probed);
    unsettled[part] = !probed.qualified[part].empty();
    if (!unsettled[part]) groups.Spread(part, context.slots);
  });

  Turnover turnover = Admit(groups, time, context, probed);
  if (std::count(unsettled.begin(), unsettled.end(), 1) > 0) {
    ParallelFor(parts, size, [&](int64_t part) {
      if (unsettled[part]) groups.Spread(part, context.slots);
    });
  }

  counters_.lookups += probed.lookups;
  counters_.hits += probed.hits;
  counters_.rejected += probed.rejected;
  counters_.overflowed += turnover.overflowed;
  counters_.admitted += turnover.ids.size();
  context.header->epoch = epoch_;
  turnover.suspect_time = timing.suspect;
  return turnover;
}

void Index::ResolveUncounted(Groups& groups, const LookupContext& context) {
  ParallelFor(context.grouping.parts, groups.batch_size(), [&](int64_t part) {
    const int32_t start = context.grouping.starts[part];
    rows_.FindEach(groups.Form(part), [&](int64_t i, int32_t slot) {
      context.slots[start + i] = slot;
      if (slot == kAbsent) return;
      rows_[slot].changed = 1;
      context.generations[start + i] = rows_[slot].generation;
    });
    groups.Spread(part, context.slots);
  });
  context.header->epoch = epoch_;
}

// Whether a batch of this size has room and memory even if all its ids are new.
bool Index::SurelyFits(int64_t ids) {
  if (options_.on_full.refuses && ids > rows_.room()) return false;
  if (options_.most_in_flight > 0 && pins_.rows() + ids > options_.most_in_flight) return false;
  if (pins_.rows() > 0 && pins_.rows() + ids > rows_.capacity()) return false;
  try {
    ExpectRows(ids);
    candidates_.Expect(ids);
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
    const int32_t candidate_slot = candidates_.Find(ids[i]);
    const int64_t before = candidate_slot == kAbsent ? 0 : candidates_[candidate_slot].count;
    deserving += before + groups.counts()[start + i] >= options_.min_used_times;
    newcomers += candidate_slot == kAbsent;
  });
  demand.ids += ids.size;
  demand.unpinned_rows += unpinned_rows;
  demand.deserving += deserving;
  demand.newcomers += newcomers;
}

void Index::RequireFit(const Demand& demand) {
  if (options_.on_full.refuses) RequireRoom(demand.deserving);
  const int64_t held = pins_.rows() + demand.unpinned_rows;
  const bool replaces = options_.on_full.score != nullptr;
  // A batch that is too large by itself overflows. Planned rows must not make one do that.
  int64_t room = replaces ? rows_.capacity() - held : rows_.room();
  if (replaces && pins_.rows() > 0) room = demand.deserving;
  const int64_t in_flight = held + std::min<int64_t>(demand.deserving, room);
  const int64_t most = options_.most_in_flight > 0 ? options_.most_in_flight : rows_.capacity();
  if (in_flight > most) {
    Fail(Code::kResourceExhausted, "the steps in flight need ", in_flight, " rows at once, and ",
         options_.most_in_flight > 0 ? "its top tier" : "it", " holds ", most,
         "; raise device_vocabulary_size to at least ", in_flight * options_.shards,
         pins_.rows() == 0 ? ""
                           : Text(", and by ", demand.ids * options_.shards,
                                  " for each further batch that is planned ahead of its step"));
  }
  ExpectRows(demand.deserving);
  candidates_.Expect(demand.newcomers);
}

// Touches the rows of one part and counts its other ids. Only the maps' records change.
void Index::Probe(const Groups& groups, int64_t part, int64_t time, const LookupContext& context,
                  Probed& probed) {
  const int32_t start = context.grouping.starts[part];
  const Span<const int64_t> ids(groups.ids() + start, context.grouping.sizes[part]);
  const int64_t* const counts = groups.counts();
  const int64_t tick = counters_.tick;
  std::vector<int64_t> missing_ids;
  std::vector<int32_t> missing_groups;
  int64_t hits = 0;
  rows_.FindEach(ids, [&](int64_t i, int32_t slot) {
    const int32_t group = start + static_cast<int32_t>(i);
    context.slots[group] = slot;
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
    context.generations[group] = row.generation;
    hits += counts[group];
  });
  int64_t unpinned = ids.size - missing_ids.size();
  if (pins_.rows() > 0) {
    unpinned -= std::count_if(context.slots + start, context.slots + start + ids.size,
                              [&](int32_t slot) { return slot != kAbsent && pins_.Holds(slot); });
  }

  std::vector<QualifiedId> qualified;
  std::vector<CandidateRecord> newcomers;
  qualified.reserve(missing_ids.size());
  int64_t misses = 0, rejected = 0;
  const auto count = [&](int64_t i, int32_t candidate_slot) {
    const int32_t group = missing_groups[i];
    const int64_t total =
        counts[group] + (candidate_slot == kAbsent ? 0 : candidates_[candidate_slot].count);
    misses += counts[group];
    if (candidate_slot != kAbsent) candidates_[candidate_slot].Set(total, tick);
    if (total >= options_.min_used_times) {
      const int32_t rank = static_cast<int32_t>(qualified.size());
      qualified.push_back({missing_ids[i], total, group, candidate_slot, rank});
      return;
    }
    rejected += counts[group];
    if (candidate_slot == kAbsent)
      newcomers.push_back(CandidateRecord::Of(missing_ids[i], total, tick));
  };
  if (options_.counts_ids()) {
    candidates_.FindEach(missing_ids, count);
  } else {
    for (size_t i = 0; i < missing_ids.size(); ++i) count(i, kAbsent);
  }
  probed.qualified[part] = std::move(qualified);
  probed.newcomers[part] = std::move(newcomers);
  probed.lookups += hits + misses;
  probed.hits += hits;
  probed.rejected += rejected;
  probed.unpinned_rows_read += unpinned;
}

// Gives rows to the qualified ids or, if there are too few, to those that came first. The rest stay
// admission candidates.
Turnover Index::Admit(const Groups& groups, int64_t time, const LookupContext& context,
                      Probed& probed) {
  const Stripes<QualifiedId>& qualified = probed.qualified;
  probed.first_ranks = Offsets(qualified);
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
    Stripes<int32_t> admitted_candidates(qualified.size());
    ParallelFor(qualified.size(), admitted, [&](int64_t part) {
      for (const QualifiedId& qualified_id : qualified[part]) {
        if (qualified_id.candidate_slot != kAbsent)
          admitted_candidates[part].push_back(qualified_id.candidate_slot);
      }
    });
    candidates_.EraseAll(candidates_.all_buckets(), admitted_candidates);
    Remember(std::move(probed.newcomers), counters_.tick, counters_.waiting_hand, candidates_);
  }

  // Last, as an allocation that failed after this would leave ids with their slots' old rows.
  rows_.InsertAll(qualified, [&](int64_t part, int64_t i, int32_t slot) {
    const QualifiedId& qualified_id = qualified[part][i];
    const int64_t rank = probed.first_ranks[part] + qualified_id.rank;
    turnover.ids[rank] = qualified_id.id;
    turnover.slots[rank] = context.slots[qualified_id.group] = slot;
    RowRecord& row = rows_[slot];
    row.time = time;
    row.tick = counters_.tick;
    row.count = Saturate(qualified_id.count);
    context.generations[qualified_id.group] = row.generation;
  });
  return turnover;
}

// Leaves only the `room` qualified ids that came first, and gives the occurrences of the others.
int64_t Index::TurnAway(const Groups& groups, int64_t room, Probed& probed) const {
  const int64_t wanted = probed.first_ranks.back();
  if (room > 0) {  // On one thread, but only in the lookup that takes the last free rows.
    std::vector<QualifiedId*> all;
    for (std::vector<QualifiedId>& some : probed.qualified) {
      for (QualifiedId& qualified_id : some) all.push_back(&qualified_id);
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
  ParallelFor(probed.qualified.size(), wanted, [&](int64_t part) {
    std::vector<QualifiedId> kept;
    int64_t occurrences = 0;
    for (const QualifiedId& qualified_id : probed.qualified[part]) {
      if (qualified_id.rank < room) {
        kept.push_back(qualified_id);
        continue;
      }
      occurrences += groups.counts()[qualified_id.group];
      if (options_.counts_ids() && qualified_id.candidate_slot == kAbsent) {
        probed.newcomers[part].push_back(
            CandidateRecord::Of(qualified_id.id, qualified_id.count, counters_.tick));
      }
    }
    probed.qualified[part] = std::move(kept);
    overflowed += occurrences;
  });
  return overflowed;
}

}  // namespace mxrec

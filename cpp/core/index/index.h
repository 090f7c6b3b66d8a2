// Index: which id has which slot. Admission, eviction and replacement exist here and nowhere else,
// whichever back end holds the rows. It takes no lock: its Shard does.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "core/base/span.h"
#include "core/batch/groups.h"
#include "core/index/candidates.h"
#include "core/index/clock.h"
#include "core/index/id_map.h"
#include "core/index/lookup_context.h"
#include "core/index/pins.h"
#include "core/index/policies.h"

namespace mxrec {

struct IndexOptions {
  int64_t capacity = 1;
  int64_t admission_capacity = 0;
  int64_t min_used_times = 0;
  uint64_t max_cold_secs = 0;
  Policy on_full = kPolicies[0];
  bool preallocate = true;
  int64_t most_in_flight = 0;  // If not 0, the most rows that one lookup and all pins may hold.
  int64_t shards = 1;          // Of the table, for advice on its size.

  bool counts_ids() const { return min_used_times > 1; }
};

struct RowRecord {
  int64_t id;
  int64_t time;              // The greatest `now` of the id's training lookups.
  int64_t tick;              // The ordinal of the last of them.
  uint32_t count;            // Its occurrences, saturating.
  uint32_t generation : 31;  // How often the slot has been freed.
  uint32_t changed : 1;

  void Retire() { ++generation; }
};
static_assert(sizeof(RowRecord) == 32);

// The time of a row from `weights=` or an import, until the next training lookup gives it its own.
// Such a row is never cold.
inline constexpr int64_t kUndated = INT64_MAX;
inline bool IsUndated(const RowRecord& row) {
  return row.time == kUndated && (row.count == 0 || row.tick == 0);
}

// X(name), for everything that an index counts. A checkpoint keeps them all.
#define MXREC_COUNTERS(X) \
  X(step)                 \
  X(tick)                 \
  X(accumulated)          \
  X(row_hand)             \
  X(waiting_hand)         \
  X(lookups)              \
  X(hits)                 \
  X(admitted)             \
  X(rejected)             \
  X(overflowed)           \
  X(evicted)              \
  X(nonfinite)

struct Counters {
#define MXREC_DECLARE(name) int64_t name = 0;
  MXREC_COUNTERS(MXREC_DECLARE)
#undef MXREC_DECLARE
  std::optional<int64_t> latest_now;
};

// Which slots a call has made change hands.
struct Turnover {
  // The fresh ids, whose rows and state the row store must now start.
  std::vector<int64_t> ids;
  std::vector<int32_t> slots;
  // The rows that were replaced. The store has them still, until it starts the fresh ones.
  std::vector<int64_t> victim_ids = {};
  std::vector<int32_t> victim_slots = {};
  int64_t first_ordinal = 0;  // The number of ids admitted before the fresh ones.
  int64_t overflowed = 0;     // Occurrences of ids that deserved a slot and found none.
  std::optional<int64_t> suspect_time = {};  // One that the lookup has made count as another.
};

class Index {
 public:
  explicit Index(const IndexOptions& options);
  // What a new one takes, and for how many slots.
  static int64_t Bytes(const IndexOptions& options);
  static int64_t FirstReach(const IndexOptions& options);

  // The slots that have memory: see IdMap. `grow` is called with the new number before that rises.
  int64_t reach() const { return rows_.reach(); }
  void OnGrowth(std::function<void(int64_t slots)> grow) { grow_ = std::move(grow); }

  // A training lookup: forms the groups, counts, admits and touches their ids, and writes their
  // slots into the lookup context, whose grouping `groups` must use. The groups then hold the slots
  // too, ready for Unsort. If it throws for want of room or memory, nothing has changed.
  Turnover Resolve(Groups& groups, const Moment& moment, const LookupContext& context);

  // The same for a lookup that is not counted. It only notes that the rows found are to change.
  void ResolveUncounted(Groups& groups, const LookupContext& context);

  // A read-only lookup of the positions [begin, end).
  void Find(const Batch& batch, int64_t begin, int64_t end, int32_t* slots) const;

  // Writes the slots of one part of a lookup context, with kAbsent where the id has lost its row
  // since.
  void Redeem(const LookupContext& context, int64_t part, int32_t* slots) const;
  // Whether all of a lookup context's slots are still its ids', and still noted as changed.
  bool IsCurrent(const LookupContext& context) const { return context.header->epoch == epoch_; }
  int64_t epoch() const { return epoch_; }
  // Notes that rows are about to change. Threads may note different slots at once.
  void NoteChanges(Span<const int32_t> slots);

  // A pinned row is neither evicted nor replaced until each lookup context that pinned it has let
  // go. To remove it, or to clear the index, drops its pins.
  void ReservePins() { pins_.Reserve(reach()); }
  bool IsPinned(int32_t slot) const { return pins_.Holds(slot); }
  const Pins& pins() const { return pins_; }
  void Pin(const LookupContext& context) { ChangePins(context, 1); }
  void Unpin(const LookupContext& context) { ChangePins(context, -1); }

  // Gives every id a slot, bypassing admission, or throws and changes nothing.
  Turnover Claim(Span<const int64_t> ids, int32_t* slots);

  void RemoveRows(Span<const int64_t> ids);
  void RemoveCandidates(Span<const int64_t> ids);
  void Clear();
  int64_t Evict(std::optional<int64_t> now);

  // The greatest `now` that a lookup has passed, or else the wall clock.
  int64_t Clock() const;
  // Heals a suspect clock if the rows show other times, as those of an old checkpoint may. Gives
  // what the clock was then.
  std::optional<int64_t> HealStoredClock();
  // After an upsert. Each copy of a table has dated its rows by its own wall clock, so the next
  // lookup that brings the common one dates them again.
  void DateAgain() { dates_again_ = !counters_.latest_now; }
  // Gives every row the time kUndated. Whoever writes that time itself must call NoteUndated.
  void Undate();
  void NoteUndated() { has_undated_ = true; }

  // For snapshots: see ChangeLog.
  void MarkChanges();

  const IndexOptions& options() const { return options_; }
  int64_t bytes() const { return rows_.bytes() + candidates_.bytes() + pins_.bytes(); }
  IdMap<RowRecord>& rows() { return rows_; }
  const IdMap<RowRecord>& rows() const { return rows_; }
  CandidateMap& candidates() { return candidates_; }
  Counters& counters() { return counters_; }
  const Counters& counters() const { return counters_; }

 private:
  struct QualifiedId;
  struct Demand;
  struct Probed;
  struct Timing {
    int64_t time;
    std::optional<int64_t> suspect;
  };

  // Moves the clock on for a lookup, and gives the time of its rows: see clock.h.
  Timing Advance(const Moment& moment);
  Timing MoveClock(const Moment& moment);
  std::optional<int64_t> LastTrustedTime(int64_t wall_clock) const;
  void Heal(int64_t time, int64_t wall_clock);
  template <class Chosen>
  void DateRows(int64_t time, const Chosen& chosen);

  void RequireRoom(int64_t new_ids) const;
  void ExpectRows(int64_t new_ids);
  bool SurelyFits(int64_t ids);
  void CountDemand(const Groups& groups, int64_t part, Demand& demand) const;
  void RequireFit(const Demand& demand);
  void Probe(const Groups& groups, int64_t part, int64_t time, const LookupContext& context,
             Probed& probed);
  Turnover Admit(const Groups& groups, int64_t time, const LookupContext& context, Probed& probed);
  int64_t TurnAway(const Groups& groups, int64_t room, Probed& probed) const;
  void Replace(int64_t wanted, int64_t spare, Turnover& turnover);
  std::vector<int32_t> LeastUsed(const Window& window, int64_t count) const;
  int64_t EvictRows(const Window& window, const Stripes<int32_t>& slots);
  bool StillHolds(const LookupContext& context, int64_t group) const;
  void ChangePins(const LookupContext& context, int32_t change);

  IndexOptions options_;
  IdMap<RowRecord> rows_;
  CandidateMap candidates_;
  Pins pins_;
  std::function<void(int64_t)> grow_ = [](int64_t) {};
  Counters counters_;
  // Moves whenever a slot is freed or `changed` bits are cleared. While it stands, a lookup context
  // is good as it is, and its update need not visit the records.
  int64_t epoch_ = 0;
  bool dates_again_ = false;
  bool has_undated_ = false;
};

}  // namespace mxrec

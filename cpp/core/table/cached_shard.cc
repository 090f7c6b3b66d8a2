#include "core/table/cached_shard.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <shared_mutex>
#include <unordered_set>

#include "core/base/error.h"
#include "core/base/threads.h"
#include "core/table/merging.h"
#include "core/table/top_k.h"

namespace mxrec {
namespace {

constexpr int32_t kZerosPlace = 0, kDefaultPlace = 1;
constexpr int64_t kPositionsPerTask = 4096;

std::vector<int32_t> Padded(std::vector<int32_t> list, int64_t least, int32_t filler) {
  list.resize(std::max<int64_t>(list.size(), least), filler);
  return list;
}

}  // namespace

// An update between its plan and its confirmation.
struct CachedShard::Pending : CachePin {
  struct Row {
    int32_t slot;
    int32_t cache_slot;  // Or kAbsent.
    uint32_t generation;
  };

  std::vector<Row> above, below;
  int64_t least_rows, epoch;
  StateLayout layout;
  bool confirmed = false;

  int64_t Padded(size_t size) const { return std::max<int64_t>(size, least_rows); }
};

CachedShard::CachedShard(ShardOptions options)
    : Shard(std::move(options)),
      rows_(store<HostRows>()),
      cache_(index_, options_.index.most_in_flight) {
  Require(cache_.count() > 0, "a cache on a device needs rows below it");
}

void CachedShard::NoteResolved(const Plan& plan) {
  const LookupContext& context = plan.context();
  std::atomic<int64_t> in_memory{0};
  ParallelFor(context.grouping.parts, context.header->ids, [&](int64_t part) {
    const Span<const int32_t> slots(context.slots + context.grouping.starts[part],
                                    context.grouping.sizes[part]);
    const std::vector<int32_t> cache_slots = cache_.Of(slots);
    int64_t own = 0;
    for (int64_t i = 0; i < slots.size; ++i) {
      own += slots[i] != kAbsent && cache_slots[i] == kAbsent && rows_.IsInMemory(slots[i]);
    }
    in_memory += own;
  });
  host_hits_ += in_memory - plan.turnover().slots.size();
}

void CachedShard::AddToStats(int64_t& bytes, TierHits& hits) const {
  const int64_t floats = (int64_t{spare_row()} + 1) * (options_.dim + rows_.layout().width());
  bytes += cache_.host_bytes() + floats * sizeof(float);
  hits.host += host_hits_;
}

std::shared_ptr<CachePin> CachedShard::Locate(Span<const int32_t> slots,
                                              const AllocateLocated& allocate) {
  const auto pin = std::make_shared<CachePin>();
  pin->cache_slots = cache_.Of(slots);
  std::vector<int32_t> below;
  for (int64_t i = 0; i < slots.size; ++i) {
    if (slots[i] >= 0 && pin->cache_slots[i] == kAbsent) below.push_back(slots[i]);
  }
  const Located out = allocate(slots.size, below.size());
  int32_t next = kFixedExtras;
  for (int64_t i = 0; i < slots.size; ++i) {
    const bool is_above = pin->cache_slots[i] != kAbsent;
    out.slots[i] = is_above ? pin->cache_slots[i] : neutral_row();
    out.places[i] = slots[i] == kAbsent ? kDefaultPlace : kZerosPlace;
    if (slots[i] >= 0 && !is_above) out.places[i] = next++;
  }
  const int64_t dim = options_.dim;
  std::fill_n(out.extras + kZerosPlace * dim, dim, 0.0f);
  std::copy_n(options_.default_value.data(), dim, out.extras + kDefaultPlace * dim);
  rows_.Get(below, out.extras + kFixedExtras * dim, nullptr);
  cache_.Pin(pin, Use::kRead);
  return pin;
}

std::shared_ptr<CachePin> CachedShard::PlanLookup(const Batch& batch, const Moment& moment,
                                                  int32_t* context,
                                                  const AllocateLocated& allocate) {
  const int64_t size = batch.ids.size;
  Plan plan(*this, batch, context);
  const Buffer<int32_t> slots(size);

  std::unique_lock<FairLock> guard(lock_);
  ResolveLocked(plan, moment);
  FetchLocked(plan);
  ParallelRanges(size, kPositionsPerTask, size,
                 [&](int64_t begin, int64_t end) { plan.Slots(begin, end, &slots[begin]); });
  const std::shared_ptr<CachePin> pin = Locate({slots.data(), size}, allocate);
  guard.unlock();
  rows_.Flush();
  WarnAfterLookup(plan.turnover());
  return pin;
}

std::shared_ptr<CachePin> CachedShard::PlanRead(const Batch& batch,
                                                const AllocateLocated& allocate) {
  const std::shared_lock<FairLock> guard(lock_);
  CheckLoaded();
  return Locate({SlotsOf(batch).data(), batch.ids.size}, allocate);
}

std::shared_ptr<CachePin> CachedShard::PlanUniqueRows(const LookupContext& unique_rows,
                                                      const AllocateLocated& allocate) {
  const std::shared_lock<FairLock> guard(lock_);
  KeepCounts(unique_rows.header->plan);
  return Locate({SlotsOf(unique_rows).data(), unique_rows.header->gradient_rows}, allocate);
}

std::shared_ptr<CachePin> CachedShard::PlanExport(
    const std::function<int64_t*(int64_t)>& allocate_ids, const AllocateLocated& allocate) {
  const std::shared_lock<FairLock> guard(lock_);
  CheckLoaded();
  const IdMap<RowRecord>& rows = index_.rows();
  const std::vector<int32_t> slots = rows.LiveSlots();
  int64_t* ids = allocate_ids(slots.size());
  for (const int32_t slot : slots) *ids++ = rows[slot].id;
  return Locate(slots, allocate);
}

std::shared_ptr<CachePin> CachedShard::PlanTopK(
    const Search& search, const std::function<int64_t*(int64_t)>& allocate_ids,
    const AllocateLocated& allocate) {
  const std::shared_lock<FairLock> guard(lock_);
  CheckLoaded();
  std::vector<int32_t> above, below;
  for (const int32_t slot : index_.rows().LiveSlots()) {
    (cache_.Of(slot) == kAbsent ? below : above).push_back(slot);
  }
  mxrec::TopK(search, index_, rows_, std::move(below));
  int64_t* ids = allocate_ids(above.size());
  for (const int32_t slot : above) *ids++ = index_.rows()[slot].id;
  return Locate(above, allocate);
}

std::shared_ptr<CachePin> CachedShard::PlanUpsert(Span<const int64_t> ids, const Matrix& values,
                                                  int32_t* targets) {
  // The pin comes first, so that no row is taken down over what the host is about to be given.
  const auto pin = std::make_shared<CachePin>();
  std::unique_lock<FairLock> guard(lock_);
  index_.Find({ids}, 0, ids.size, targets);
  pin->cache_slots = cache_.Of({targets, ids.size});
  cache_.Pin(pin, Use::kWrite);
  guard.unlock();
  Upsert(ids, values);

  std::unordered_set<int32_t> later;
  for (int64_t i = ids.size; i-- > 0;) {
    const int32_t cache_slot = pin->cache_slots[i];
    targets[i] =
        cache_slot != kAbsent && later.insert(cache_slot).second ? cache_slot : spare_row();
  }
  return pin;
}

CachedUpdate CachedShard::PlanUpdate(
    const StateLayout& layout, Span<const float> hyper, const std::vector<LookupContext>& contexts,
    int64_t least_rows, int32_t* inverse,
    const std::function<std::pair<float*, float*>(int64_t)>& allocate) {
  CheckRule(layout, hyper, options_.dim);
  const auto pending = std::make_shared<Pending>();
  CachedUpdate update;

  std::unique_lock<FairLock> guard(lock_);
  rows_.RequireSound();
  const bool restarts = !rows_.layout().Matches(layout);
  const std::string old_rule = UseLayout(layout);
  if (restarts) cache_.ForgetState();
  const std::vector<int32_t> slots = MergeContexts(index_, contexts, inverse);
  const std::vector<int32_t> cache_slots = pending->cache_slots = cache_.Of(slots);
  const int64_t below = std::count(cache_slots.begin(), cache_slots.end(), kAbsent);
  const std::vector<int32_t> free = cache_.MakeRoom(below, *pending);
  pending->least_rows = least_rows;
  pending->epoch = index_.epoch();
  pending->layout = layout;

  const int32_t first_below = pending->Padded(slots.size() - below);
  std::vector<int32_t> places, below_slots;
  for (size_t i = 0; i < slots.size(); ++i) {
    const uint32_t generation = index_.rows()[slots[i]].generation;
    if (cache_slots[i] != kAbsent) {
      places.push_back(update.above.size());
      update.above.push_back(cache_slots[i]);
      update.above_state.push_back(cache_.HasState(slots[i]) ? cache_slots[i] : neutral_row());
      pending->above.push_back({slots[i], cache_slots[i], generation});
      continue;
    }
    const size_t place = below_slots.size();
    places.push_back(first_below + place);
    below_slots.push_back(slots[i]);
    pending->below.push_back({slots[i], place < free.size() ? free[place] : kAbsent, generation});
    if (place >= free.size()) update.returning.push_back(place);
  }
  const int64_t room = pending->Padded(below), width = layout.width();
  places.push_back(first_below + room);
  const std::pair<float*, float*> out = allocate(room);
  rows_.Get(below_slots, out.first, out.second);
  update.leaving = Padded(pending->leaving, least_rows, spare_row());
  update.step = index_.counters().step + 1;
  cache_.Pin(update.pin = pending, Use::kWrite);
  guard.unlock();

  std::fill(out.first + below * options_.dim, out.first + room * options_.dim, 0.0f);
  std::fill(out.second + below * width, out.second + room * width, 0.0f);
  for (const LookupContext& context : contexts) {
    for (int32_t* end = inverse + context.header->ids; inverse < end; ++inverse) {
      *inverse = places[*inverse];
    }
  }
  update.above = Padded(std::move(update.above), least_rows, spare_row());
  update.above_state = Padded(std::move(update.above_state), least_rows, neutral_row());
  update.arriving = Padded(free, room, spare_row());
  update.returning = Padded(std::move(update.returning), least_rows, 0);
  WarnOfNewRule(old_rule, layout.rule);
  return update;
}

void CachedShard::ConfirmUpdate(int64_t pin, bool due, Span<const int32_t> finite,
                                Span<const float> values, Span<const float> state) {
  const auto pending = std::dynamic_pointer_cast<Pending>(cache_.Find(pin));
  std::unique_lock<FairLock> guard(lock_);
  Require(pending != nullptr && !std::exchange(pending->confirmed, true),
          "the pin is not that of an update under way");
  const auto has_no_cache_slot = [](const Pending::Row& row) { return row.cache_slot == kAbsent; };
  const int64_t first_below = pending->Padded(pending->above.size());
  const int64_t down = pending->Padded(pending->leaving.size()) +
                       pending->Padded(std::count_if(pending->below.begin(), pending->below.end(),
                                                     has_no_cache_slot));
  Require(finite.size == first_below + pending->Padded(pending->below.size()) &&
              values.size == down * options_.dim && state.size == down * pending->layout.width(),
          "what the update gave back is not of the size that was planned");

  // If another rule has come between, what this one made of the state is of no use.
  const bool same_rule = rows_.layout().Matches(pending->layout);
  int64_t nonfinite = 0;
  const auto enter = [&](const std::vector<Pending::Row>& rows, const int32_t* written,
                         bool fresh) {
    for (const Pending::Row& row : rows) {
      if (!*written++) {
        ++nonfinite;
        continue;
      }
      RowRecord& record = index_.rows()[row.slot];
      if (pending->epoch != index_.epoch()) {
        if (record.generation != row.generation) continue;
        record.changed = 1;
      }
      const bool moves = fresh ? row.cache_slot != kAbsent && cache_.Of(row.slot) == kAbsent
                               : cache_.HasState(row.slot) != same_rule;
      if (moves) cache_.Enter(row.slot, row.cache_slot, same_rule);
    }
  };
  enter(pending->above, finite.data, false);
  enter(pending->below, finite.data + first_below, true);
  if (due) CountSteps(1, nonfinite);
  TakeDown(*pending, finite.data + first_below, values.data, same_rule ? state.data : nullptr);
  guard.unlock();
  if (due) WarnAfterUpdate(nonfinite);
}

void CachedShard::TakeDown(const Pending& pending, const int32_t* finite, const float* values,
                           const float* state) {
  std::vector<int32_t> whole, stateless;
  for (const int32_t cache_slot : pending.leaving) {
    const int32_t slot = cache_.SlotOf(cache_slot);
    const bool has_state = slot != kAbsent && cache_.HasState(slot);
    whole.push_back(has_state ? slot : kAbsent);
    stateless.push_back(has_state ? kAbsent : slot);
  }
  whole.resize(pending.Padded(whole.size()), kAbsent);
  for (const Pending::Row& row : pending.below) {
    const bool stands = *finite++ && index_.rows()[row.slot].generation == row.generation;
    if (row.cache_slot == kAbsent) whole.push_back(stands ? row.slot : kAbsent);
  }
  rows_.Put(whole, values, state);
  rows_.Put(stateless, values, nullptr);
  for (const int32_t cache_slot : pending.leaving) {
    if (cache_.SlotOf(cache_slot) != kAbsent) cache_.Leave(cache_slot);
  }
}

void CachedShard::CacheSlotsOf(Span<const int32_t> slots, int32_t* cache_slots,
                               int32_t* state_cache_slots) const {
  for (int64_t i = 0; i < slots.size; ++i) {
    cache_slots[i] = cache_.Of(slots[i]);
    state_cache_slots[i] =
        cache_slots[i] != kAbsent && cache_.HasState(slots[i]) ? cache_slots[i] : kAbsent;
  }
}

}  // namespace mxrec

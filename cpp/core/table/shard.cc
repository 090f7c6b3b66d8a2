#include "core/table/shard.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <mutex>
#include <random>
#include <shared_mutex>

#include "core/base/error.h"
#include "core/storage/tiered_rows.h"

namespace mxrec {
namespace {

// They start at random, so that a handle stored by one process names no table in another.
int64_t NextSerial() {
  static std::atomic<int64_t> next{(int64_t{std::random_device()() >> 2} + 1) << 32};
  return next++;
}

struct CheckRange {
  template <class T>
  void operator()(const char*, const T&) const {}
  void operator()(const char* name, int64_t value, int64_t low, int64_t high) const {
    Require(value >= low && value <= high, name, " must be from ", low, " to ", high, ", got ",
            value);
  }
};

ShardOptions Checked(ShardOptions options) {
  const InitialValues& first = options.initial_values;
  options.ForEach(CheckRange());
  std::vector<float>& row = options.default_value;
  if (row.size() == 1) row = std::vector<float>(options.dim, row[0]);
  Require(static_cast<int64_t>(row.size()) == options.dim, "default_value must have 1 or ",
          options.dim, " numbers, got ", row.size());
  const StorageOptions& storage = options.storage;
  Require(storage.disk_capacity == 0 || !storage.folder.empty(), "rows on a disk need a folder");
  const int64_t below = storage.host_capacity + storage.disk_capacity;
  options.index.most_in_flight = below > 0 ? options.index.capacity - below : 0;
  options.index.shards = first.shards;
  if (first.random.distribution == Distribution::kBlock) {
    Require(!first.block.empty() && first.block.size() % options.dim == 0, "the initializer gave ",
            first.block.size(), " values, for rows of ", options.dim);
    Require(ActiveKernels().all_finite(first.block.data(), first.block.size()),
            "the initializer gave NaN or infinite values");
  }
  return options;
}

const IndexOptions& IfItFits(const ShardOptions& options, const StoreKind& kind) {
  const int64_t store_bytes = kind.host_bytes(Index::FirstReach(options.index), options.dim);
  RequireMemory(Index::Bytes(options.index) + store_bytes,
                Text("a shard of ", options.index.capacity, " rows of ", options.dim));
  return options.index;
}

StoreKind OnHost(const StorageOptions& storage) {
  const auto make = [](const RowOptions& options) -> std::unique_ptr<RowStore> {
    if (options.storage.disk_capacity > 0) return std::make_unique<TieredRows>(options);
    return std::make_unique<HostRows>(options);
  };
  const int64_t below = storage.disk_capacity, number_bytes = storage.bfloat16 ? 2 : 4;
  return {make, [=](int64_t slots, int64_t dim) {
            return std::max<int64_t>(slots - below, 0) * dim * number_bytes;
          }};
}

}  // namespace

std::string About(const std::string& name) { return Text("table \"", name, "\": "); }

Shard::Shard(ShardOptions options) : Shard(options, OnHost(options.storage)) {}

Shard::Shard(ShardOptions options, const StoreKind& kind)
    : options_(Checked(std::move(options))),
      index_(IfItFits(options_, kind)),
      serial_(NextSerial()),
      store_(kind.make({options_.index.capacity, options_.dim, options_.default_value,
                        options_.initial_values, options_.storage, options_.name, index_})) {
  index_.OnGrowth([this](int64_t slots) {
    store_->Grow(slots);
    if (accumulator_) accumulator_->Grow(slots);
    if (summer_) summer_->Grow(slots);
  });
}

void Shard::StartOrUndo(const Turnover& fresh, const std::function<void()>& start) {
  try {
    start();
  } catch (const std::exception&) {
    index_.RemoveRows(fresh.ids);
    throw;
  }
}

void Shard::Upsert(Span<const int64_t> ids, const Matrix& values, Origin origin) {
  Require(values.rows == ids.size && values.dim == options_.dim, "upsert needs values of shape [",
          ids.size, ", ", options_.dim, "], got [", values.rows, ", ", values.dim, "]");
  HostRows& storage = store<HostRows>();
  const Buffer<int32_t> slots(ids.size);
  const std::lock_guard<FairLock> guard(lock_);
  store_->RequireSound();
  const Turnover fresh = index_.Claim(ids, slots.data());
  StartOrUndo(fresh, [&] {
    storage.Blank(fresh.slots);
    storage.Put({slots.data(), ids.size}, values.data, nullptr);
  });
  NoteUpsert(origin, ids.size);
}

void Shard::Remove(Span<const int64_t> ids) {
  const std::lock_guard<FairLock> guard(lock_);
  index_.RemoveRows(ids);
  index_.RemoveCandidates(ids);
}

void Shard::Clear() {
  const std::lock_guard<FairLock> guard(lock_);
  index_.Clear();
  store_->Clear();
  provenance_.interrupted = provenance_.trained = provenance_.has_loaded_state = false;
  provenance_.cleared_tick = index_.counters().tick;
  provenance_.unloaded.clear();
}

int64_t Shard::Evict(std::optional<int64_t> now) {
  std::unique_lock<FairLock> guard(lock_);
  const std::optional<int64_t> suspect = index_.HealStoredClock();
  const int64_t evicted = index_.Evict(now);
  guard.unlock();
  WarnOfSuspectTime(suspect);
  return evicted;
}

void Shard::Export(const std::function<std::pair<int64_t*, float*>(int64_t)>& allocate) {
  const HostRows& storage = store<HostRows>();
  const std::shared_lock<FairLock> guard(lock_);
  CheckLoaded();
  std::pair<int64_t*, float*> out = allocate(index_.rows().size());
  index_.rows().ForLiveSlots([&](const std::vector<int32_t>& slots) {
    for (const int32_t slot : slots) *out.first++ = index_.rows()[slot].id;
    storage.Get(slots, out.second, nullptr);
    out.second += slots.size() * options_.dim;
  });
}

double Shard::Sample(const Draws& draws) {
  const std::lock_guard<FairLock> guard(lock_);
  CheckLoaded();
  return sampler_.Draw(index_, draws);
}

Stats Shard::GetStats() {
  const std::shared_lock<FairLock> guard(lock_);
  const Counters& counted = index_.counters();
  int64_t bytes = index_.bytes() + store_->bytes() + (accumulator_ ? accumulator_->bytes() : 0);
  bytes += (summer_ ? summer_->bytes() : 0) + sampler_.bytes();
  TierHits hits = store_->hits();
  AddToStats(bytes, hits);
  return {index_.rows().size(),
          index_.rows().capacity(),
          bytes,
          counted.lookups,
          counted.hits,
          counted.admitted,
          counted.rejected,
          counted.overflowed,
          counted.evicted,
          counted.nonfinite,
          reads_->lookups,
          reads_->misses,
          hits.host,
          hits.disk};
}

int64_t Shard::Step() {
  const std::shared_lock<FairLock> guard(lock_);
  return index_.counters().step;
}

int64_t Shard::Clock() {
  std::unique_lock<FairLock> guard(lock_);
  const std::optional<int64_t> suspect = index_.HealStoredClock();
  const int64_t time = index_.Clock();
  guard.unlock();
  WarnOfSuspectTime(suspect);
  return time;
}

bool Shard::IsAsNew() {
  const std::shared_lock<FairLock> guard(lock_);
  return !has_had_weights_ && !HasBeenUsed();
}

bool Shard::TakesWeights() {
  const std::shared_lock<FairLock> guard(lock_);
  if (provenance_.cleared_tick == index_.counters().tick) return index_.rows().size() == 0;
  return !has_had_weights_ && !HasBeenUsed();
}

bool Shard::Reinitialize() {
  const std::lock_guard<FairLock> guard(lock_);
  if (provenance_.trained) {
    Fail(
        Code::kFailedPrecondition,
        "it has been trained, and running get_init_hashtable_op() again would keep its rows while "
        "the variables start anew. To start it anew too, run its clear() first. To initialize only "
        "tables that are new, run tf.tables_initializer()");
  }
  if (provenance_.cleared_tick != index_.counters().tick) return false;
  index_.counters().step = index_.counters().accumulated = 0;
  return true;
}

bool Shard::KeepWeights() {
  const std::lock_guard<FairLock> guard(lock_);
  if (!has_had_weights_ || HasBeenUsed()) return false;
  provenance_.unloaded.clear();
  return true;
}

void Shard::RequireLoad(std::string message) {
  const std::lock_guard<FairLock> guard(lock_);
  provenance_.unloaded = std::move(message);
}

void Shard::CheckLoaded() const {
  if (!provenance_.unloaded.empty()) Fail(Code::kFailedPrecondition, provenance_.unloaded);
}

std::string Shard::Base() {
  const std::shared_lock<FairLock> guard(lock_);
  return BaseLocked();
}

std::string Shard::BaseLocked() {
  return index_.rows().log().complete() && index_.candidates().log().complete() ? lineage_.base
                                                                                : "";
}

bool Shard::IsJustLoaded() {
  const std::shared_lock<FairLock> guard(lock_);
  return provenance_.restored_tick == index_.counters().tick && !provenance_.trained;
}

bool Shard::IsInterrupted() {
  const std::shared_lock<FairLock> guard(lock_);
  return provenance_.interrupted && provenance_.restored_tick.value_or(0) == index_.counters().tick;
}

void Shard::MarkInterrupted() {
  const std::lock_guard<FairLock> guard(lock_);
  const int64_t tick = index_.counters().tick;
  provenance_.interrupted = true;
  provenance_.restored_tick = tick > 0 ? std::optional<int64_t>(tick) : std::nullopt;
}

Shard& Shard::Hold::held() const {
  if (!active()) Fail(Code::kFailedPrecondition, "its snapshot or restore has ended");
  return *shard_;
}

void Shard::Hold::Release() {
  if (active()) guard_.unlock();
}

bool Shard::HasBeenUsed() const {
  return provenance_.upserted || provenance_.restored_tick || provenance_.interrupted ||
         provenance_.trained || index_.counters().tick > 0;
}

void Shard::NoteUpsert(Origin origin, int64_t rows) {
  if (origin == Origin::kUser) planned_counts_.KeepRows();
  if (origin == Origin::kWeights) {
    has_had_weights_ = true;
    if (rows > 0) index_.Undate();  // Weights only go into an empty shard.
    return;
  }
  provenance_.upserted = true;
  provenance_.unloaded.clear();
  index_.DateAgain();
}

}  // namespace mxrec

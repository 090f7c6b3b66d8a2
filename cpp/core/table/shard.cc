#include "core/table/shard.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <mutex>
#include <random>
#include <shared_mutex>

#include "core/base/error.h"

namespace mxrec {
namespace {

// They start at random, so that a handle stored by one process names no table in another.
int64_t NextSerial() {
  static std::atomic<int64_t> next{(int64_t{std::random_device()() >> 2} + 1) << 32};
  return next++;
}

struct CheckRange {
  template <class T>
  void operator()(const char*, T) const {}
  void operator()(const char* name, int64_t value, int64_t low, int64_t high) const {
    Require(value >= low && value <= high, name, " must be from ", low, " to ", high, ", got ",
            value);
  }
};

ShardOptions Checked(ShardOptions options) {
  const FirstValues& first = options.first_values;
  options.ForEachNumber(CheckRange());
  if (first.random.distribution == Distribution::kBlock) {
    Require(!first.block.empty() && first.block.size() % options.dim == 0, "the initializer gave ",
            first.block.size(), " values, for rows of ", options.dim);
    Require(ActiveKernels().all_finite(first.block.data(), first.block.size()),
            "the initializer gave NaN or infinite values");
  }
  return options;
}

const IndexOptions& IfItFits(const ShardOptions& options,
                             int64_t (*store_bytes)(int64_t, int64_t)) {
  RequireMemory(Index::Bytes(options.index) + store_bytes(options.index.capacity, options.dim),
                Text("a shard of ", options.index.capacity, " rows of ", options.dim));
  return options.index;
}

}  // namespace

std::string About(const std::string& name) { return Text("table \"", name, "\": "); }

Shard::Shard(ShardOptions options) : Shard(std::move(options), KindOf<HostRows>()) {}

Shard::Shard(ShardOptions options, StoreKind kind)
    : options_(Checked(std::move(options))),
      index_(IfItFits(options_, kind.host_bytes)),
      serial_(NextSerial()),
      store_(kind.make({options_.index.capacity, options_.dim, options_.default_value,
                        options_.first_values})) {}

void Shard::Upsert(Span<const int64_t> ids, const Matrix& values, Origin origin) {
  Require(values.rows == ids.size && values.dim == options_.dim, "upsert needs values of shape [",
          ids.size, ", ", options_.dim, "], got [", values.rows, ", ", values.dim, "]");
  HostRows& storage = store<HostRows>();
  const Buffer<int32_t> slots(ids.size);
  const std::lock_guard<FairLock> guard(lock_);
  const Turnover fresh = index_.Claim(ids, slots.data());
  storage.BeforeWriting({slots.data(), ids.size});
  for (const int32_t slot : fresh.slots) storage.ResetState(slot);
  NoteUpsert(origin);
  for (int64_t i = 0; i < ids.size; ++i) {
    std::copy_n(values.data + i * values.dim, values.dim, storage.values(slots[i]));
  }
}

void Shard::Remove(Span<const int64_t> ids) {
  const std::lock_guard<FairLock> guard(lock_);
  index_.RemoveRows(ids);
  index_.RemoveWaiting(ids);
}

void Shard::Clear() {
  const std::lock_guard<FairLock> guard(lock_);
  index_.Clear();
  provenance_.interrupted = false;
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
  std::pair<int64_t*, float*> out = allocate(index_.rows().size());
  index_.rows().ForLiveSlots([&](const std::vector<int32_t>& slots) {
    for (const int32_t slot : slots) *out.first++ = index_.rows()[slot].id;
    ActiveKernels().gather(storage.source(), slots, out.second, false);
    out.second += slots.size() * options_.dim;
  });
}

Stats Shard::GetStats() {
  const std::shared_lock<FairLock> guard(lock_);
  const Counters& counted = index_.counters();
  return {index_.rows().size(),
          index_.rows().capacity(),
          index_.bytes() + store_->bytes() + (accumulator_ ? accumulator_->bytes() : 0),
          counted.lookups,
          counted.hits,
          counted.admitted,
          counted.rejected,
          counted.overflowed,
          counted.evicted,
          counted.nonfinite};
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

bool Shard::KeepWeights() {
  const std::shared_lock<FairLock> guard(lock_);
  if (!has_had_weights_ || HasBeenUsed()) return false;
  notices_.left_behind.Spend();
  return true;
}

std::string Shard::Base() {
  const std::shared_lock<FairLock> guard(lock_);
  return BaseLocked();
}

std::string Shard::BaseLocked() {
  return index_.rows().log().complete() && index_.waiting().log().complete() ? lineage_.base : "";
}

bool Shard::IsJustLoaded() {
  const std::shared_lock<FairLock> guard(lock_);
  return provenance_.restored_tick == index_.counters().tick;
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
         index_.counters().tick > 0;
}

void Shard::NoteUpsert(Origin origin) {
  (origin == Origin::kWeights ? has_had_weights_ : provenance_.upserted) = true;
  index_.DateAgain();
}

}  // namespace mxrec

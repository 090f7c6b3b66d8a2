#include "core/table/shard.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <mutex>
#include <random>
#include <shared_mutex>

#include "core/base/error.h"
#include "core/base/threads.h"

namespace mxrec {
namespace {

constexpr int64_t kMostRows = 1'000'000'000;

// They start at random, so that a handle stored by one process names no table in another.
int64_t NextSerial() {
  static std::atomic<int64_t> next{(int64_t{std::random_device()() >> 2} + 1) << 32};
  return next++;
}

void RequireWithin(const char* what, int64_t value, int64_t low, int64_t high) {
  Require(value >= low && value <= high, what, " must be from ", low, " to ", high, ", got ",
          value);
}

ShardOptions Checked(ShardOptions options) {
  const FirstValues& first = options.first_values;
  RequireWithin("the dimension", options.dim, 1, kMostDim);
  RequireWithin("the capacity", options.index.capacity, 1, kMostRows);
  RequireWithin("admission_capacity", options.index.admission_capacity, 0, INT32_MAX);
  RequireWithin("min_used_times", options.index.min_used_times, 0, INT32_MAX);
  RequireWithin("the shard's number", first.part, 0, std::max<int64_t>(first.parts, 0) - 1);
  if (first.random.distribution == Distribution::kBlock) {
    Require(!first.block.empty() && first.block.size() % options.dim == 0, "the initializer gave ",
            first.block.size(), " values, for rows of ", options.dim);
    Require(ActiveKernels().all_finite(first.block.data(), first.block.size()),
            "the initializer gave NaN or infinite values");
  }
  const int64_t floats = options.holds_rows ? options.index.capacity * options.dim : 0;
  RequireMemory(Index::Bytes(options.index) + floats * sizeof(float),
                Text("a shard of ", options.index.capacity, " rows of ", options.dim));
  return options;
}

}  // namespace

std::string About(const std::string& name) { return Text("table \"", name, "\": "); }

Shard::Shard(ShardOptions options)
    : options_(Checked(std::move(options))), serial_(NextSerial()), index_(options_.index) {
  if (options_.holds_rows) {
    rows_.emplace(options_.index.capacity, options_.dim, options_.default_value);
  }
}

Rows& Shard::rows() {
  if (!rows_) Fail(Code::kFailedPrecondition, "its rows are on the device, out of this op's reach");
  return *rows_;
}

void Shard::Lookup(const Batch& batch, const Bags& bags, const Moment& moment, float* out,
                   int32_t* ticket_memory) {
  Rows& storage = rows();
  const Ticket ticket = Ticket::In(ticket_memory, batch.ids.size);
  *ticket.header = {serial_, 0, batch.ids.size, bags.results()};
  Groups groups(batch, ticket.grouping);

  std::unique_lock<FairLock> guard(lock_);
  const Fresh fresh = index_.Resolve(groups, moment, ticket);
  storage.Start(fresh, options_.first_values);
  ReadRows(
      storage.source(), bags,
      [&](int64_t begin, int64_t end, int32_t* slots) { groups.Unsort(begin, end, slots); }, out);
  guard.unlock();

  if (bags.pooled()) {  // An occurrence's gradient is its bag's.
    const Buffer<int32_t> bag_of = bags.ResultRows();
    int32_t* sources = ticket.grouping.sources;
    const int64_t size = ticket.grouping.starts[ticket.grouping.parts];
    ParallelRanges(size, 8192, size, [&](int64_t i, int64_t end) {
      for (; i < end; ++i) sources[i] = bag_of[sources[i]];
    });
  }
  WarnAfterLookup(moment, fresh);
}

void Shard::Read(const Batch& batch, const Bags& bags, float* out) {
  WarnIfNeverFilled("a read-only lookup");
  const std::shared_lock<FairLock> guard(lock_);
  ReadRows(
      rows().source(), bags,
      [&](int64_t begin, int64_t end, int32_t* slots) { index_.Find(batch, begin, end, slots); },
      out);
}

void Shard::Upsert(Span<const int64_t> ids, const Matrix& values, Origin origin) {
  Require(values.rows == ids.size && values.dim == options_.dim, "upsert needs values of shape [",
          ids.size, ", ", options_.dim, "], got [", values.rows, ", ", values.dim, "]");
  Rows& storage = rows();
  const Buffer<int32_t> slots(ids.size);
  const std::lock_guard<FairLock> guard(lock_);
  const Fresh fresh = index_.Claim(ids, slots.data());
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
  const Rows& storage = rows();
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
  return {
      index_.rows().size(),
      index_.rows().capacity(),
      index_.bytes() + (rows_ ? rows_->bytes() : 0) + (accumulator_ ? accumulator_->bytes() : 0),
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

bool Shard::HasBeenUsed() const {
  return provenance_.upserted || provenance_.restored_tick || provenance_.interrupted ||
         index_.counters().tick > 0;
}

void Shard::NoteUpsert(Origin origin) {
  (origin == Origin::kWeights ? has_had_weights_ : provenance_.upserted) = true;
  index_.DateAgain();
}

}  // namespace mxrec

// A shard's first two stages, Plan and Read.
#include <algorithm>
#include <mutex>
#include <shared_mutex>
#include <utility>

#include "core/base/error.h"
#include "core/base/threads.h"
#include "core/table/shard.h"

namespace mxrec {

Plan::Plan(Shard& shard, const Batch& batch, int32_t* context)
    : shard_(shard),
      context_(LookupContext::In(context, batch.ids.size)),
      groups_(batch, context_.grouping) {
  *context_.header = {shard.serial(), 0, batch.ids.size, batch.ids.size};
}

void Plan::Unpin() {
  if (std::exchange(pinned_, false)) shard_.Unpin(context_);
}

void Plan::PointAt(const Bags& bags) {
  if (!bags.pooled()) return;
  context_.header->gradient_rows = bags.results();
  const Buffer<int32_t> bag_of = bags.ResultRows();
  int32_t* sources = context_.grouping.sources;
  const int64_t size = context_.grouping.starts[context_.grouping.parts];
  ParallelRanges(size, 4096, size, [&](int64_t i, int64_t end) {
    for (; i < end; ++i) sources[i] = bag_of[sources[i]];
  });
}

void Shard::Advance(Plan& plan, Plan::Stage from, Plan::Stage to) const {
  Require(&plan.shard_ == this, "the plan is another table's");
  Require(plan.stage_ == from, "a plan is resolved once, and then read once");
  plan.stage_ = to;
}

void Shard::ResolveLocked(Plan& plan, const Moment& moment) {
  Advance(plan, Plan::Stage::kSplit, Plan::Stage::kSpoiled);
  CheckLoaded();
  store_->RequireSound();
  plan.counted_ = moment.counted;
  if (moment.counted) {
    const bool is_sampled = sampler_.Follows(index_);
    plan.turnover_ = index_.Resolve(plan.groups_, moment, plan.context_);
    StartOrUndo(plan.turnover_, [&] { store_->Start(plan.turnover_); });
    if (is_sampled) sampler_.NoteLookup(index_, plan.context_, plan.turnover_);
    NoteResolved(plan);
  } else {
    index_.ResolveUncounted(plan.groups_, plan.context_);
    planned_counts_.KeepRows();
  }
  plan.stage_ = Plan::Stage::kResolved;
}

void Shard::FetchLocked(const Plan& plan) {
  if (!plan.counted_) return;  // Its rows are read and trained where they are.
  if (const std::unique_ptr<Fetch> fetch = store_->BeginFetch(plan.context_)) {
    fetch->Wait();
    fetch->Finish(Latest::kSpared);
  }
}

void Shard::Resolve(Plan& plan, const Moment& moment, Pinning pinning) {
  std::unique_lock<FairLock> guard(lock_);
  if (pinning == Pinning::kPin) index_.ReservePins();
  const Counters before = index_.counters();
  ResolveLocked(plan, moment);
  if (const int64_t serial = plan.context_.header->plan) {
    planned_counts_.Add(serial, plan.groups_, plan.turnover_, index_, before);
  }
  if (pinning == Pinning::kPin) {
    index_.Pin(plan.context_);
    plan.pinned_ = true;
    if (const std::unique_ptr<Fetch> fetch = store_->BeginFetch(plan.context_)) {
      guard.unlock();
      fetch->Wait();
      guard.lock();
      fetch->Finish(Latest::kFair);
    }
  } else {
    FetchLocked(plan);
  }
  guard.unlock();
  store_->Flush();
  WarnAfterLookup(plan.turnover_);
}

void Shard::CancelCounts(int64_t plan) {
  const std::lock_guard<FairLock> guard(lock_);
  planned_counts_.Cancel(plan, index_);
  sampler_.LoseTrack();
}

void Shard::Unpin(const LookupContext& context) {
  const std::lock_guard<FairLock> guard(lock_);
  index_.Unpin(context);
}

void Shard::ReadLocked(Plan& plan, const Bags& bags, float* out) {
  const LookupContext& context = plan.context_;
  Require(bags.positions() == context.header->ids, "the bags are not those of the plan's batch");
  Advance(plan, Plan::Stage::kResolved, Plan::Stage::kRead);
  if (!index_.IsCurrent(context)) {
    const Buffer<int32_t> slots(context.header->ids);
    ParallelFor(context.grouping.parts, context.header->ids, [&](int64_t part) {
      index_.Redeem(context, part, &slots[context.grouping.starts[part]]);
      plan.groups_.Spread(part, slots.data());
    });
  }
  store<HostRows>().Read(
      bags, [&](int64_t begin, int64_t end, int32_t* slots) { plan.Slots(begin, end, slots); },
      out);
}

void Shard::Read(Plan& plan, const Bags& bags, float* out) {
  std::shared_lock<FairLock> guard(lock_);
  ReadLocked(plan, bags, out);
  guard.unlock();
  plan.PointAt(bags);
}

Buffer<int32_t> Shard::SlotsOf(const LookupContext& unique_rows) const {
  CheckLoaded();
  const Grouping& grouping = unique_rows.grouping;
  const int64_t size = unique_rows.header->gradient_rows;
  Buffer<int32_t> slots(size);
  std::fill_n(slots.data(), size, kPadding);
  ParallelFor(grouping.parts, size, [&](int64_t part) {
    const Buffer<int32_t> own(grouping.sizes[part]);
    index_.Redeem(unique_rows, part, own.data());
    for (int64_t i = grouping.starts[part]; i < grouping.starts[part + 1]; ++i) {
      slots[grouping.sources[i]] = own[grouping.inverse[i]];
    }
  });
  return slots;
}

Buffer<int32_t> Shard::SlotsOf(const Batch& batch) const {
  const int64_t size = batch.ids.size;
  Buffer<int32_t> slots(size);
  ParallelRanges(size, 4096, size,
                 [&](int64_t begin, int64_t end) { FindToRead(batch, begin, end, &slots[begin]); });
  return slots;
}

void Shard::Read(const LookupContext& unique_rows, float* out) {
  const std::shared_lock<FairLock> guard(lock_);
  const Buffer<int32_t> slots = SlotsOf(unique_rows);
  KeepCounts(unique_rows.header->plan);
  store<HostRows>().Read(
      Bags(unique_rows.header->gradient_rows),
      [&](int64_t begin, int64_t end, int32_t* at) { std::copy(&slots[begin], &slots[end], at); },
      out);
}

void Shard::Lookup(const Batch& batch, const Bags& bags, const Moment& moment, float* out,
                   int32_t* context) {
  store<HostRows>();  // Throws before anything has changed.
  Plan plan(*this, batch, context);
  std::unique_lock<FairLock> guard(lock_);
  ResolveLocked(plan, moment);
  FetchLocked(plan);
  ReadLocked(plan, bags, out);
  guard.unlock();
  store_->Flush();
  plan.PointAt(bags);
  WarnAfterLookup(plan.turnover_);
}

void Shard::Read(const Batch& batch, const Bags& bags, float* out) {
  const std::shared_lock<FairLock> guard(lock_);
  CheckLoaded();
  store<HostRows>().Read(
      bags,
      [&](int64_t begin, int64_t end, int32_t* slots) { FindToRead(batch, begin, end, slots); },
      out);
}

}  // namespace mxrec

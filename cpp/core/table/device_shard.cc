#include "core/table/device_shard.h"

#include <algorithm>
#include <mutex>
#include <shared_mutex>

#include "core/base/error.h"
#include "core/base/threads.h"

namespace mxrec {
namespace {

constexpr int32_t kZerosPlace = 0, kDefaultPlace = 1;
constexpr int64_t kPositionsPerTask = 4096;

// Leaves each slot in `slots` once, and gives the new place of each entry, negative for kAbsent.
std::vector<int32_t> KeepDistinct(std::vector<int32_t>& slots, bool may_repeat) {
  std::vector<int32_t> places(slots.size());
  if (!may_repeat) {
    int32_t kept = 0;
    for (size_t i = 0; i < slots.size(); ++i) {
      places[i] = slots[i] == kAbsent ? kAbsent : kept;
      if (slots[i] != kAbsent) slots[kept++] = slots[i];
    }
    slots.resize(kept);
    return places;
  }
  std::vector<int64_t> wide(slots.begin(), slots.end());
  const Batch batch = {wide, {}, kAbsent};
  Distinct distinct(batch, 1);
  std::vector<int64_t> kept(distinct.size()), counts(distinct.size());
  int64_t size;
  distinct.Write(kept.data(), counts.data(), places.data(), &size);
  slots.assign(kept.begin(), kept.end());
  return places;
}

}  // namespace

DeviceShard::DeviceShard(std::shared_ptr<Shard> shard)
    : shard_(std::move(shard)), marks_(shard_->options().index.capacity) {
  Require(!options().holds_rows, "its rows are on the host, not on a device");
}

void DeviceShard::Lookup(const Batch& batch, const Moment& moment, int32_t* ticket_memory,
                         const AllocateLocated& allocate) {
  const int64_t size = batch.ids.size;
  const Ticket ticket = Ticket::In(ticket_memory, size);
  *ticket.header = {shard_->serial(), 0, size, size};
  Groups groups(batch, ticket.grouping);
  const Buffer<int32_t> slots(size);

  std::unique_lock<FairLock> guard(shard_->lock());
  const Fresh fresh = shard_->index().Resolve(groups, moment, ticket);
  MarkUnwritten(fresh);
  ParallelRanges(size, kPositionsPerTask, size,
                 [&](int64_t begin, int64_t end) { groups.Unsort(begin, end, &slots[begin]); });
  Locate({slots.data(), size}, allocate);
  guard.unlock();
  shard_->WarnAfterLookup(moment, fresh);
}

void DeviceShard::Read(const Batch& batch, const AllocateLocated& allocate) {
  shard_->WarnIfNeverFilled("a read-only lookup");
  const int64_t size = batch.ids.size;
  const Buffer<int32_t> slots(size);
  const std::shared_lock<FairLock> guard(shard_->lock());
  ParallelRanges(size, kPositionsPerTask, size, [&](int64_t begin, int64_t end) {
    shard_->index().Find(batch, begin, end, &slots[begin]);
  });
  Locate({slots.data(), size}, allocate);
}

void DeviceShard::Export(const std::function<int64_t*(int64_t)>& allocate_ids,
                         const AllocateLocated& allocate) {
  const std::shared_lock<FairLock> guard(shard_->lock());
  const IdMap<RowRecord>& rows = shard_->index().rows();
  int64_t* ids = allocate_ids(rows.size());
  std::vector<int32_t> all;
  rows.ForLiveSlots([&](const std::vector<int32_t>& slots) {
    for (const int32_t slot : slots) *ids++ = rows[slot].id;
    Append(all, slots);
  });
  Locate(all, allocate);
}

void DeviceShard::Locate(Span<const int32_t> slots, const AllocateLocated& allocate) const {
  const auto is_unwritten = [&](int32_t slot) { return slot >= 0 && marks_[slot] >= kUnwritten; };
  // The first of the extras that each task fills.
  std::vector<int64_t> starts(slots.size / kPositionsPerTask + 2);
  ParallelRanges(slots.size, kPositionsPerTask, slots.size, [&](int64_t begin, int64_t end) {
    starts[begin / kPositionsPerTask + 1] =
        std::count_if(slots.data + begin, slots.data + end, is_unwritten);
  });
  for (size_t task = 1; task < starts.size(); ++task) starts[task] += starts[task - 1];

  const ShardOptions& options = shard_->options();
  const int64_t dim = options.dim;
  const Located out = allocate(slots.size, starts.back());
  std::fill_n(out.extras + kZerosPlace * dim, dim, 0.0f);
  std::fill_n(out.extras + kDefaultPlace * dim, dim, options.default_value);
  ParallelRanges(slots.size, kPositionsPerTask, slots.size, [&](int64_t i, int64_t end) {
    int64_t next = kFixedExtras + starts[i / kPositionsPerTask];
    for (; i < end; ++i) {
      const int32_t slot = slots[i];
      out.slots[i] = slot < 0 || is_unwritten(slot) ? neutral_row() : slot;
      out.places[i] = slot == kAbsent ? kDefaultPlace : kZerosPlace;
      if (!is_unwritten(slot)) continue;
      options.first_values.Write(shard_->index().rows()[slot].id, marks_[slot] - kUnwritten, dim,
                                 out.extras + next * dim);
      out.places[i] = static_cast<int32_t>(next++);
    }
  });
}

int32_t DeviceShard::StateSlot(int32_t slot) const {
  return slot >= 0 && marks_[slot] == kWritten ? slot : neutral_row();
}

UpdatePlan DeviceShard::PlanUpdate(const StateLayout& layout, Span<const float> hyper,
                                   const std::vector<Ticket>& tickets, int64_t least_rows,
                                   int32_t* members, const AllocateLocated& allocate) {
  CheckRule(FindRule(layout.rule), layout, hyper, options().dim);

  std::unique_lock<FairLock> guard(shard_->lock());
  const std::string old_rule = layout_.Matches(layout) ? "" : layout_.rule;
  if (!layout_.Matches(layout)) StartState();
  layout_ = layout;

  std::vector<int32_t> slots = MergeTickets(tickets, members);
  const int64_t live = slots.size();
  slots.resize(std::max(live + 1, least_rows), kHole);
  Locate(slots, allocate);
  UpdatePlan plan = {std::vector<int32_t>(slots.size(), neutral_row()),
                     std::vector<int32_t>(slots.size(), spare_row()),
                     {},
                     shard_->index().counters().step + 1};
  for (int64_t i = 0; i < live; ++i) {
    plan.targets[i] = slots[i];
    plan.state_slots[i] = StateSlot(slots[i]);
    if (marks_[slots[i]] != kWritten) plan.receipts.push_back(ReceiptFor(i, slots[i]));
  }
  guard.unlock();

  shard_->WarnOfNewRule(old_rule, layout.rule);
  return plan;
}

// Gives the distinct slots that the tickets still hold. Other positions join the row after those.
std::vector<int32_t> DeviceShard::MergeTickets(const std::vector<Ticket>& tickets,
                                               int32_t* members) {
  std::vector<int32_t> slots;
  std::vector<int64_t> offsets;  // Of each part of each ticket in `slots`.
  for (const Ticket& ticket : tickets) {
    for (int64_t part = 0; part < ticket.grouping.parts; ++part) {
      offsets.push_back(slots.size());
      slots.resize(slots.size() + ticket.grouping.sizes[part]);
      shard_->index().Redeem(ticket, part, slots.data() + offsets.back());
    }
  }
  const std::vector<int32_t> places = KeepDistinct(slots, tickets.size() > 1);
  const int32_t nowhere = static_cast<int32_t>(slots.size());
  const int64_t* offset = offsets.data();
  for (const Ticket& ticket : tickets) {
    const Grouping& grouping = ticket.grouping;
    std::fill_n(members, ticket.header->ids, nowhere);
    // On one thread: the parts' positions interleave, so threads would share every cache line.
    for (int64_t part = 0; part < grouping.parts; ++part, ++offset) {
      for (int64_t i = grouping.starts[part]; i < grouping.starts[part + 1]; ++i) {
        const int32_t place = places[*offset + grouping.members[i]];
        members[grouping.sources[i]] = place < 0 ? nowhere : place;
      }
    }
    members += ticket.header->ids;
  }
  return slots;
}

void DeviceShard::StartState() {
  for (int64_t slot = 0; slot < shard_->index().rows().slot_end(); ++slot) {
    marks_[slot] = std::max(marks_[slot], kStateless);
  }
  shard_->index().counters().step = 0;
  shard_->lineage() = {"", shard_->lineage().marks + 1};  // No delta would hold every new state.
}

void DeviceShard::ConfirmUpdate(Span<const Receipt> receipts, Span<const int32_t> targets,
                                Span<const int32_t> written) {
  Require(written.size == targets.size, "got ", written.size, " writes for ", targets.size);
  if (targets.empty()) return;
  int64_t nonfinite = 0;
  for (int64_t i = 0; i < targets.size; ++i) nonfinite += written[i] != targets[i];

  std::unique_lock<FairLock> guard(shard_->lock());
  for (const Receipt& receipt : receipts) {
    Require(receipt.place >= 0 && receipt.place < written.size, "a receipt is not this update's");
    if (written[receipt.place] == receipt.slot && Honours(receipt)) MarkWritten(receipt.slot);
  }
  ++shard_->index().counters().step;
  shard_->index().counters().nonfinite += nonfinite;
  guard.unlock();
  shard_->WarnAfterUpdate(nonfinite);
}

std::vector<Receipt> DeviceShard::PlanUpsert(Span<const int64_t> ids, int32_t* targets) {
  const Batch batch = {ids};
  batch.Check();
  Distinct distinct(batch, 1);
  std::vector<int64_t> distinct_ids(distinct.size()), remaining(distinct.size());
  std::vector<int32_t> groups(ids.size);
  int64_t size;
  distinct.Write(distinct_ids.data(), remaining.data(), groups.data(), &size);

  std::vector<Receipt> receipts;
  const std::lock_guard<FairLock> guard(shard_->lock());
  MarkUnwritten(shard_->index().Claim(ids, targets));
  for (int64_t i = 0; i < ids.size; ++i) {
    if (--remaining[groups[i]] > 0) {
      targets[i] = spare_row();
    } else if (marks_[targets[i]] >= kUnwritten) {
      receipts.push_back(ReceiptFor(i, targets[i]));
    }
  }
  return receipts;
}

void DeviceShard::ConfirmUpsert(Span<const Receipt> receipts, Origin origin) {
  const std::lock_guard<FairLock> guard(shard_->lock());
  shard_->NoteUpsert(origin);
  for (const Receipt& receipt : receipts) {
    if (Honours(receipt)) marks_[receipt.slot] = std::min(marks_[receipt.slot], kStateless);
  }
}

void DeviceShard::MarkUnwritten(const Fresh& fresh) {
  const ShardOptions& options = shard_->options();
  const int64_t block_rows = std::max<int64_t>(options.first_values.block.size() / options.dim, 1);
  for (size_t i = 0; i < fresh.slots.size(); ++i) {
    marks_[fresh.slots[i]] = kUnwritten + (fresh.first_ordinal + i) % block_rows;
  }
}

Receipt DeviceShard::ReceiptFor(int64_t place, int32_t slot) const {
  return {static_cast<int32_t>(place), slot,
          static_cast<int32_t>(shard_->index().rows()[slot].generation)};
}

// False if the slot has changed hands since, as the write was then another id's.
bool DeviceShard::Honours(const Receipt& receipt) const {
  Require(receipt.slot >= 0 && receipt.slot < neutral_row(), "a receipt names no slot");
  return ReceiptFor(0, receipt.slot).generation == receipt.generation;
}

Stats DeviceShard::GetStats() {
  constexpr int kBytes = 2;
  Stats stats = shard_->GetStats();
  const std::shared_lock<FairLock> guard(shard_->lock());
  const int64_t floats = (int64_t{spare_row()} + 1) * (options().dim + layout_.width());
  stats[kBytes] += marks_.bytes() + floats * sizeof(float);
  return stats;
}

}  // namespace mxrec

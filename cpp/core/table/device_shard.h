// DeviceShard: the host's side of a shard whose rows lie in TensorFlow variables on a device.
//
// The Shard's index decides, as always. This class turns its decisions into row numbers for stock
// gathers and scatters, which run later, in an order that the host does not control, or not at all
// if the run fails. So a lookup never writes to the device. A new id's row stays on the host, as
// the recipe for its first values, until an update or upsert has written it and says so with a
// Confirm. Whatever a slot held before is never read, however lookups interleave.
//
// The device's matrices have two rows after the last slot. `neutral_row` is read in place of what
// is not there: it holds zeros, or a new row's optimizer state. `spare_row` takes the writes of
// padding and is never read.
//
// All of it is guarded by the Shard's lock.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "core/base/memory.h"
#include "core/table/shard.h"

namespace mxrec {

// Row i is device[slots[i]] + extras[places[i]], of which one term is zeros.
struct Located {
  int32_t* slots;
  int32_t* places;
  float* extras;  // Zeros, default_value, and then first values.
};
inline constexpr int64_t kFixedExtras = 2;

// Gives room for `rows` rows, `unwritten` of which need first values.
using AllocateLocated = std::function<Located(int64_t rows, int64_t unwritten)>;

// A write that the host must hear of. `place` is its position among the rows written.
struct Receipt {
  int32_t place;
  int32_t slot;
  int32_t generation;
};

// One step on the distinct rows of some lookups. Its last row collects what trains nothing.
struct UpdatePlan {
  std::vector<int32_t> state_slots;  // Where each row's state is read.
  std::vector<int32_t> targets;      // Where it is written.
  std::vector<Receipt> receipts;
  int64_t step;  // From 1.
};

class DeviceShard {
 public:
  explicit DeviceShard(std::shared_ptr<Shard> shard);

  void Lookup(const Batch& batch, const Moment& moment, int32_t* ticket,
              const AllocateLocated& allocate);
  void Read(const Batch& batch, const AllocateLocated& allocate);
  void Export(const std::function<int64_t*(int64_t)>& allocate_ids,
              const AllocateLocated& allocate);

  // `members` gets, for each position of each ticket, the row of the plan that its gradient is
  // added to. The plan is padded to `least_rows`.
  UpdatePlan PlanUpdate(const StateLayout& layout, Span<const float> hyper,
                        const std::vector<Ticket>& tickets, int64_t least_rows, int32_t* members,
                        const AllocateLocated& allocate);
  // `written` is the plan's targets, with the spare row for those whose step was not finite.
  // Both are empty after a run that only accumulated, which counts as no step.
  void ConfirmUpdate(Span<const Receipt> receipts, Span<const int32_t> targets,
                     Span<const int32_t> written);

  // Of repeated ids, all but the last get the spare row.
  std::vector<Receipt> PlanUpsert(Span<const int64_t> ids, int32_t* targets);
  void ConfirmUpsert(Span<const Receipt> receipts, Origin origin);

  Stats GetStats();
  int64_t serial() const { return shard_->serial(); }
  const ShardOptions& options() const { return shard_->options(); }

  // For snapshots and restores, which hold the lock themselves.
  void Locate(Span<const int32_t> slots, const AllocateLocated& allocate) const;
  int32_t StateSlot(int32_t slot) const;
  void MarkWritten(int32_t slot) { marks_[slot] = kWritten; }
  StateLayout& layout() { return layout_; }

 private:
  // A slot's mark says what the device has of it. From kUnwritten up it has nothing, and the rest
  // of the number tells which row of the initializer's block the id was given.
  static constexpr int32_t kWritten = 0, kStateless = 1, kUnwritten = 2;

  int32_t neutral_row() const { return static_cast<int32_t>(shard_->options().index.capacity); }
  int32_t spare_row() const { return neutral_row() + 1; }
  void MarkUnwritten(const Fresh& fresh);
  Receipt ReceiptFor(int64_t place, int32_t slot) const;
  bool Honours(const Receipt& receipt) const;
  std::vector<int32_t> MergeTickets(const std::vector<Ticket>& tickets, int32_t* members);
  void StartState();

  const std::shared_ptr<Shard> shard_;
  Array<int32_t> marks_;
  StateLayout layout_;
};

}  // namespace mxrec

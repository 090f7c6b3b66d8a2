// DeviceShard: a shard whose rows are on a device. See storage/device_rows.h.
//
// It plans as any shard does. Read and Apply are stock ops in the graph, to which it gives row
// numbers, and which tell it afterwards what they have written.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "core/storage/device_rows.h"
#include "core/table/shard.h"

namespace mxrec {

// A write that the host must hear of. `place` is its position among the rows written.
struct PendingWrite {
  int32_t place;
  int32_t slot;
  int32_t generation;
};

// One step on the distinct rows of some lookups. Its last row collects what trains nothing.
struct UpdatePlan {
  std::vector<int32_t> state_slots;  // Where each row's state is read.
  std::vector<int32_t> targets;      // Where it is written.
  std::vector<PendingWrite> pending;
  int64_t step;  // From 1.
};

// Steps that the device has taken by itself, each on the entries of one plan or lookup.
struct Steps {
  StateLayout layout;
  int64_t count;
  int64_t nonfinite;
  std::vector<Ticket> tickets;  // Of those whose plans are still known.
};

// Gives the number of entries that are to hold `used`, and room for their ticket.
using AllocateEntries = std::function<std::pair<int64_t, int32_t*>(int64_t used)>;

class DeviceShard : public Shard {
 public:
  explicit DeviceShard(ShardOptions options);

  // A training lookup. It locates the batch's entries, and gives each position's in `members`.
  void PlanEntries(const Batch& batch, const Moment& moment, int32_t* members,
                   const AllocateEntries& allocate_ticket, const AllocateLocated& allocate);
  void LocateEntries(const Ticket& entries, const AllocateLocated& allocate);
  void ConfirmSteps(const Steps& steps);

  // The training lookup of earlier releases' graphs, which locates each position.
  void PlanLookup(const Batch& batch, const Moment& moment, int32_t* ticket,
                  const AllocateLocated& allocate);
  void PlanRead(const Batch& batch, const AllocateLocated& allocate);
  void PlanExport(const std::function<int64_t*(int64_t)>& allocate_ids,
                  const AllocateLocated& allocate);

  // `members` gets, for each position of each ticket, the row of the plan that its gradient is
  // added to. The plan is padded to `least_rows`.
  UpdatePlan PlanUpdate(const StateLayout& layout, Span<const float> hyper,
                        const std::vector<Ticket>& tickets, int64_t least_rows, int32_t* members,
                        const AllocateLocated& allocate);
  // `written` is the plan's targets, with the spare row for those whose step was not finite.
  // Both are empty after a run that only accumulated, which counts as no step.
  void ConfirmUpdate(Span<const PendingWrite> pending, Span<const int32_t> targets,
                     Span<const int32_t> written);

  // Of repeated ids, all but the last get the spare row.
  std::vector<PendingWrite> PlanUpsert(Span<const int64_t> ids, int32_t* targets,
                                       float* versions = nullptr);
  void ConfirmUpsert(Span<const PendingWrite> pending, Origin origin);

 private:
  PendingWrite WriteOf(int64_t place, int32_t slot) const;
  bool Honours(const PendingWrite& write) const;

  DeviceRows& rows_;
};

}  // namespace mxrec

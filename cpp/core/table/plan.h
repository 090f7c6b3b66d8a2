// Plan: the first stage of a training step. Shard::Resolve groups its batch, admits the ids and
// finds their slots. That reads no row, so it may run well ahead of the two stages that follow it.
#pragma once

#include <cstdint>

#include "core/batch/expand.h"
#include "core/batch/groups.h"
#include "core/index/index.h"
#include "core/index/lookup_context.h"

namespace mxrec {

class Shard;

class Plan {
 public:
  // Splits the batch into parts, which needs no lock. The batch and the lookup context's memory, of
  // LookupContext::Ints(ids) numbers, must last as long as the plan, and so must the shard.
  Plan(Shard& shard, const Batch& batch, int32_t* context);
  ~Plan() { Unpin(); }
  Plan(const Plan&) = delete;

  // The distinct ids' slots. It is what Shard::Update takes.
  const LookupContext& context() const { return context_; }
  // The fresh ids and the victims.
  const Turnover& turnover() const { return turnover_; }

  // The slot of each of the positions [begin, end), or kAbsent or kPadding.
  void Slots(int64_t begin, int64_t end, int32_t* slots) const {
    groups_.Unsort(begin, end, slots);
  }

  // Lets go of its rows, if it has pinned them.
  void Unpin();
  // Leaves that to whoever calls Shard::Unpin, with a lookup context of the same slots.
  void LeavePinned() { pinned_ = false; }

 private:
  friend class Shard;
  friend class UniqueRows;

  // From then on the lookup context takes the gradient of these bags.
  void PointAt(const Bags& bags);

  Shard& shard_;
  const LookupContext context_;
  Groups groups_;
  Turnover turnover_;
  enum class Stage { kSplit, kSpoiled, kResolved, kRead } stage_ = Stage::kSplit;
  bool pinned_ = false;
  bool counted_ = true;
};

}  // namespace mxrec

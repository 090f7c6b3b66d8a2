// The host's ops of the device back end: see core/table/device_shard.h and mxrec/backends/device/.
#include <algorithm>
#include <memory>

#include "core/table/device_shard.h"
#include "ops/collective.h"
#include "ops/handles.h"
#include "ops/inputs.h"

namespace mxrec {
namespace {

constexpr int64_t kPendingInts = sizeof(PendingWrite) / sizeof(int32_t);

// The first three outputs. If `padded`, their shapes depend on the number of rows alone; the
// padding of the extras is left as it is, since no place points there.
AllocateLocated LocatedOutputs(Context& context, const DeviceShard& shard, bool padded) {
  return [&context, dim = shard.options().dim, padded](int64_t rows, int64_t unwritten) {
    return Located{context.Output<int32_t>(0, {rows}), context.Output<int32_t>(1, {rows}),
                   context.Output<float>(2, {kFixedExtras + (padded ? rows : unwritten), dim})};
  };
}

void VectorOutput(Context& context, int index, Span<const int32_t> values) {
  std::copy(values.begin(), values.end(), context.Output<int32_t>(index, {values.size}));
}

void PendingOutput(Context& context, int index, Span<const PendingWrite> receipts) {
  VectorOutput(context, index,
               {reinterpret_cast<const int32_t*>(receipts.data), receipts.size * kPendingInts});
}

Span<const PendingWrite> PendingInput(Context& context, int index) {
  const Span<const int32_t> ints = context.Input<int32_t>(index);
  return {reinterpret_cast<const PendingWrite*>(ints.data), ints.size / kPendingInts};
}

void PassHandleOn(Context& context, DeviceShard& shard) {
  *context.Output<int64_t>(0, {}) = shard.serial();
}

// Passes a matrix's shape on, if the host has the bytes that it will take there.
void Reserve(Context& context) {
  const Span<const int64_t> shape = context.Input<int64_t>(1);
  RequireMemory(context.Scalar<int64_t>(2, "bytes"), context.String(0));
  std::copy(shape.begin(), shape.end(), context.Output<int64_t>(0, {shape.size}));
}

void FindBags(Context& context) {
  const int64_t positions = context.Scalar<int64_t>(1, "the number of ids");
  const Bags bags(positions, context.Input<int64_t>(0));
  Require(bags.pooled(), "row splits must have at least one element");
  VectorOutput(context, 0, {bags.ResultRows().data(), positions});
}

void Lookup(Context& context, DeviceShard& shard) {
  const Batch batch = BatchInput(context, 1);
  shard.PlanLookup(batch, MomentInput(context, 5),
                   context.Output<int32_t>(3, {Ticket::Ints(batch.ids.size)}),
                   LocatedOutputs(context, shard, context.Scalar<int64_t>(4, "padded")));
}

void Read(Context& context, DeviceShard& shard) {
  shard.PlanRead(BatchInput(context, 1),
                 LocatedOutputs(context, shard, context.Scalar<int64_t>(4, "padded")));
}

void Export(Context& context, DeviceShard& shard) {
  shard.PlanExport([&](int64_t size) { return context.Output<int64_t>(3, {size}); },
                   LocatedOutputs(context, shard, false));
}

void PlanUpdate(Context& context, DeviceShard& shard) {
  const int64_t capacity = shard.options().index.capacity;
  const Span<const float> first_state = context.Input<float>(2);
  const bool padded = context.Scalar<int64_t>(4, "padded");
  std::vector<Ticket> tickets;
  int64_t positions = 0;
  for (int input = 5; input < context.num_inputs(); ++input) {
    tickets.push_back(Ticket::Read(context.Input<int32_t>(input), shard.serial(), capacity));
    const Ticket::Header header = *tickets.back().header;
    Require(header.gradient_rows == header.ids, "the update's ticket is not a lookup's");
    positions += header.ids;
  }
  Require(positions < kMostBatchIds, "an update takes under ", kMostBatchIds, " ids");
  const UpdatePlan plan = shard.PlanUpdate(
      {context.String(1), {first_state.begin(), first_state.end()}}, context.Input<float>(3),
      tickets, padded ? std::min(positions, capacity) + 1 : 0,
      context.Output<int32_t>(3, {positions}), LocatedOutputs(context, shard, padded));
  VectorOutput(context, 4, plan.state_slots);
  VectorOutput(context, 5, plan.targets);
  PendingOutput(context, 6, plan.pending);
  *context.Output<float>(7, {}) = static_cast<float>(plan.step);
}

void ConfirmUpdate(Context& context, DeviceShard& shard) {
  shard.ConfirmUpdate(PendingInput(context, 1), context.Input<int32_t>(2),
                      context.Input<int32_t>(3));
}

void PlanUpsert(Context& context, DeviceShard& shard) {
  const Span<const int64_t> ids = context.Input<int64_t>(1);
  PendingOutput(context, 1, shard.PlanUpsert(ids, context.Output<int32_t>(0, {ids.size})));
}

template <Origin kOrigin>
void ConfirmUpsert(Context& context, DeviceShard& shard) {
  shard.ConfirmUpsert(PendingInput(context, 1), kOrigin);
}

// Stored graphs may know the pending writes by this name.
constexpr const char* kPending = "receipts: int32";

std::vector<const char*> LocatedAnd(std::vector<const char*> outputs) {
  outputs.insert(outputs.begin(), {"slots: int32", "places: int32", "extras: float"});
  return outputs;
}

[[maybe_unused]] const bool kRegistered[] = {
    RegisterOp({"MxrecDeviceReserve",
                {"what: uint8", "shape: int64", "host_bytes: int64"},
                {"granted: int64"}},
               Kernel<Collective<Reserve>>),
    RegisterOp(
        {"MxrecDeviceBags", {"splits: int64", "positions: int64"}, {"bags: int32"}, {}, false},
        Kernel<Collective<FindBags>>),
    RegisterOp({"MxrecDeviceLookup",
                {kHandle, "ids: int64", "counts: int64", "padding_id: int64", "padded: int64",
                 "now: int64", "wall_clock: int64"},
                LocatedAnd({"ticket: int32"})},
               Kernel<Collective<OnShard<Lookup>>>),
    RegisterOp({"MxrecDeviceRead",
                {kHandle, "ids: int64", "counts: int64", "padding_id: int64", "padded: int64"},
                LocatedAnd({})},
               Kernel<Collective<OnShard<Read>>>),
    RegisterOp({"MxrecDeviceExport", {kHandle}, LocatedAnd({"ids: int64"})},
               Kernel<OnShard<Export>>),
    RegisterOp({"MxrecDevicePlanUpdate",
                {kHandle, "rule: uint8", "first_state: float", "hyper: float", "padded: int64",
                 "tickets: N * int32"},
                LocatedAnd({"members: int32", "state_slots: int32", "targets: int32", kPending,
                            "step: float"}),
                {"N: int >= 1"}},
               Kernel<Collective<OnShard<PlanUpdate>>>),
    RegisterOp(
        {"MxrecDeviceConfirmUpdate", {kHandle, kPending, "targets: int32", "written: int32"}, {}},
        Kernel<Collective<OnShard<ConfirmUpdate>>>),
    RegisterOp({"MxrecDevicePlanUpsert", {kHandle, "ids: int64"}, {"targets: int32", kPending}},
               Kernel<OnShard<PlanUpsert>>),
    RegisterOp({"MxrecDeviceConfirmUpsert", {kHandle, kPending}, {}},
               Kernel<OnShard<ConfirmUpsert<Origin::kUser>>>),
    RegisterOp({"MxrecDeviceConfirmWeights", {kHandle, kPending}, {}},
               Kernel<OnShard<ConfirmUpsert<Origin::kWeights>>>),
    // Meta graphs of earlier releases have these two, and could not be imported without them.
    RegisterOp({"MxrecDeviceCreate", {kHandle}, {"owner: int64"}}, Kernel<OnShard<PassHandleOn>>),
    RegisterOp({"MxrecDeviceStats", {kHandle}, {"stats: int64"}}, Kernel<OnShard<GetStats>>),
};

}  // namespace
}  // namespace mxrec

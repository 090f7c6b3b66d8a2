// The host's ops of the device back end: see core/table/device_shard.h and mxrec/backends/device/.
#include <algorithm>
#include <memory>

#include "core/table/device_shard.h"
#include "core/table/unique_rows.h"
#include "ops/collective.h"
#include "ops/handles.h"
#include "ops/inputs.h"

namespace mxrec {
namespace {

constexpr int64_t kPendingInts = sizeof(PendingWrite) / sizeof(int32_t);

// The first four outputs. If `padded`, their shapes depend on the number of rows alone; the
// padding of the extras is left as it is, since no place points there.
AllocateLocated LocatedOutputs(Context& context, const DeviceShard& shard, bool padded) {
  return [&context, dim = shard.options().dim, padded](int64_t rows, int64_t unwritten) {
    return Located{context.Output<int32_t>(0, {rows}), context.Output<int32_t>(1, {rows}),
                   context.Output<float>(2, {kFixedExtras + (padded ? rows : unwritten), dim}),
                   context.Output<float>(3, {rows})};
  };
}

void VectorOutput(Context& context, int index, Span<const int32_t> values) {
  std::copy(values.begin(), values.end(), context.Output<int32_t>(index, {values.size}));
}

void PendingOutput(Context& context, int index, Span<const PendingWrite> writes) {
  VectorOutput(context, index,
               {reinterpret_cast<const int32_t*>(writes.data), writes.size * kPendingInts});
}

Span<const PendingWrite> PendingInput(Context& context, int index) {
  const Span<const int32_t> ints = context.Input<int32_t>(index);
  return {reinterpret_cast<const PendingWrite*>(ints.data), ints.size / kPendingInts};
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

template <bool kCounted>
void Lookup(Context& context, DeviceShard& shard) {
  const Batch batch = BatchInput(context, 1);
  const int64_t padded = context.Scalar<int64_t>(4, "padded");
  const auto allocate = [&](int64_t used) {
    const int64_t size = std::max(used, padded ? kFixedRows + batch.ids.size : 0);
    return std::pair(size, context.Output<int32_t>(4, {LookupContext::Ints(size)}));
  };
  const Moment moment = kCounted ? MomentInput(context, 5) : Moment::Uncounted();
  shard.PlanUniqueRows(batch, moment, context.Output<int32_t>(5, {batch.ids.size}), allocate,
                       LocatedOutputs(context, shard, padded));
}

void Read(Context& context, DeviceShard& shard) {
  shard.PlanRead(BatchInput(context, 1),
                 LocatedOutputs(context, shard, context.Scalar<int64_t>(4, "padded")));
}

void Export(Context& context, DeviceShard& shard) {
  shard.PlanExport([&](int64_t size) { return context.Output<int64_t>(4, {size}); },
                   LocatedOutputs(context, shard, false));
}

void PlanUpdate(Context& context, DeviceShard& shard) {
  const int64_t capacity = shard.options().index.capacity;
  const bool padded = context.Scalar<int64_t>(4, "padded");
  std::vector<LookupContext> lookup_contexts;
  int64_t positions = 0;
  for (int input = 5; input < context.num_inputs(); ++input) {
    lookup_contexts.push_back(shard.ReadContext(context.Input<int32_t>(input)));
    const LookupContext::Header header = *lookup_contexts.back().header;
    Require(header.gradient_rows == header.ids, "the update's lookup context is not a lookup's");
    positions += header.ids;
  }
  Require(positions < kMostBatchIds, "an update takes under ", kMostBatchIds, " ids");
  const std::vector<PendingWrite> pending = shard.PlanUpdate(
      LayoutInput(context, 1), context.Input<float>(3), lookup_contexts,
      padded ? std::min(positions, capacity) + 1 : 0, context.Output<int32_t>(4, {positions}),
      LocatedOutputs(context, shard, padded));
  for (int input = 5; input < context.num_inputs(); ++input) {
    NoteRunOf(context.Input<int32_t>(input));
  }
  PendingOutput(context, 5, pending);
}

void ConfirmUpdate(Context& context, DeviceShard& shard) {
  shard.ConfirmUpdate(PendingInput(context, 1), context.Input<int32_t>(2),
                      context.Input<int32_t>(3));
}

void ConfirmStep(Context& context, DeviceShard& shard) {
  const StateLayout layout = LayoutInput(context, 1);
  CheckLayout(layout, shard.options().dim);
  const int64_t nonfinite = context.Scalar<int64_t>(4, "nonfinite");
  Require(nonfinite >= 0 && nonfinite < kMostBatchIds, nonfinite, " rows cannot be nonfinite");
  shard.ConfirmSteps({layout, 1, nonfinite, {shard.ReadContext(context.Input<int32_t>(3))}});
}

void PlanUpsert(Context& context, DeviceShard& shard) {
  const Span<const int64_t> ids = context.Input<int64_t>(1);
  PendingOutput(context, 1,
                shard.PlanUpsert(ids, context.Output<int32_t>(0, {ids.size}),
                                 context.Output<float>(2, {ids.size})));
}

template <Origin kOrigin>
void ConfirmUpsert(Context& context, DeviceShard& shard) {
  shard.ConfirmUpsert(PendingInput(context, 1), kOrigin);
}

constexpr const char* kPending = "pending: int32";

std::vector<const char*> LocatedAnd(std::vector<const char*> outputs) {
  outputs.insert(outputs.begin(),
                 {"slots: int32", "places: int32", "extras: float", "versions: float"});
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
    RegisterOp({"MxrecDeviceLocateLookup",
                {kHandle, "ids: int64", "counts: int64", "padding_id: int64", "padded: int64",
                 "now: int64", "wall_clock: int64"},
                LocatedAnd({"context: int32", "inverse: int32"})},
               Kernel<Collective<OnShard<Lookup<true>>>>),
    RegisterOp({"MxrecDeviceUncountedLocateLookup",
                {kHandle, "ids: int64", "counts: int64", "padding_id: int64", "padded: int64"},
                LocatedAnd({"context: int32", "inverse: int32"})},
               Kernel<Collective<OnShard<Lookup<false>>>>),
    RegisterOp({"MxrecDeviceLocateRead",
                {kHandle, "ids: int64", "counts: int64", "padding_id: int64", "padded: int64"},
                LocatedAnd({})},
               Kernel<Collective<OnShard<Read>>>),
    RegisterOp({"MxrecDeviceLocateExport", {kHandle}, LocatedAnd({"ids: int64"})},
               Kernel<OnShard<Export>>),
    RegisterOp({"MxrecDeviceLocateUpdate",
                {kHandle, "rule: uint8", "first_state: float", "hyper: float", "padded: int64",
                 "contexts: N * int32"},
                LocatedAnd({"inverse: int32", kPending}),
                {"N: int >= 1"}},
               Kernel<Collective<OnShard<PlanUpdate>>>),
    RegisterOp({"MxrecDeviceLocateUpsert",
                {kHandle, "ids: int64"},
                {"targets: int32", kPending, "versions: float"}},
               Kernel<OnShard<PlanUpsert>>),
    RegisterOp(
        {"MxrecDeviceEndUpdate", {kHandle, kPending, "targets: int32", "written: int32"}, {}},
        Kernel<Collective<OnShard<ConfirmUpdate>>>),
    RegisterOp(
        {"MxrecDeviceEndStep",
         {kHandle, "rule: uint8", "first_state: float", "context: int32", "nonfinite: int64"},
         {}},
        Kernel<Collective<OnShard<ConfirmStep>>>),
    RegisterOp({"MxrecDeviceEndUpsert", {kHandle, kPending}, {}},
               Kernel<OnShard<ConfirmUpsert<Origin::kUser>>>),
    RegisterOp({"MxrecDeviceEndWeights", {kHandle, kPending}, {}},
               Kernel<OnShard<ConfirmUpsert<Origin::kWeights>>>),
};

}  // namespace
}  // namespace mxrec

// The host's ops of a device above lower tiers: see core/table/cached_shard.h and
// mxrec/backends/device/cached.py.
#include <algorithm>
#include <memory>

#include "core/table/cached_shard.h"
#include "ops/collective.h"
#include "ops/handles.h"
#include "ops/inputs.h"
#include "ops/search.h"

namespace mxrec {
namespace {

// The pin's number, in a tensor that keeps it alive until the run has no more use for that.
void PinOutput(Context& context, int index, std::shared_ptr<CachePin> pin) {
  struct alignas(kCacheLine) Holder {
    int64_t number;
    std::shared_ptr<CachePin> pin;
  };
  const auto drop = [](void*, size_t, void* holder) { delete static_cast<Holder*>(holder); };
  Holder* const holder = new Holder{pin->number, std::move(pin)};
  context.SetOutput(index, Tensor(Tf().TF_NewTensor(TF_INT64, nullptr, 0, &holder->number,
                                                    sizeof(int64_t), drop, holder)));
}

// The first three outputs. If `padded`, their shapes depend on the number of rows alone.
AllocateLocated LocatedOutputs(Context& context, const Shard& shard, bool padded) {
  return [&context, dim = shard.options().dim, padded](int64_t rows, int64_t below) {
    return Located{context.Output<int32_t>(0, {rows}), context.Output<int32_t>(1, {rows}),
                   context.Output<float>(2, {kFixedExtras + (padded ? rows : below), dim})};
  };
}

// A lookup context whose gradient has a row for each of its ids.
LookupContext LookupContextInput(Context& context, int index, const Shard& shard) {
  const LookupContext lookup_context = shard.ReadContext(context.Input<int32_t>(index));
  Require(lookup_context.header->gradient_rows == lookup_context.header->ids,
          "the lookup context is of a pooled lookup");
  return lookup_context;
}

template <bool kCounted>
void Lookup(Context& context, CachedShard& shard) {
  const Batch batch = BatchInput(context, 1);
  const AllocateLocated outputs =
      LocatedOutputs(context, shard, context.Scalar<int64_t>(4, "padded"));
  int32_t* const lookup_context = context.Output<int32_t>(4, {LookupContext::Ints(batch.ids.size)});
  const Moment moment = kCounted ? MomentInput(context, 5) : Moment::Uncounted();
  PinOutput(context, 3, shard.PlanLookup(batch, moment, lookup_context, outputs));
}

void Read(Context& context, CachedShard& shard) {
  const AllocateLocated outputs =
      LocatedOutputs(context, shard, context.Scalar<int64_t>(4, "padded"));
  PinOutput(context, 3, shard.PlanRead(BatchInput(context, 1), outputs));
}

void ReadPlan(Context& context, CachedShard& shard) {
  const LookupContext unique_rows = LookupContextInput(context, 1, shard);
  RequireFresh(shard, context.Scalar<int64_t>(2, "clearings"));
  const AllocateLocated outputs =
      LocatedOutputs(context, shard, context.Scalar<int64_t>(3, "padded"));
  PinOutput(context, 3, shard.PlanUniqueRows(unique_rows, outputs));
}

void Export(Context& context, CachedShard& shard) {
  const auto ids = [&](int64_t size) { return context.Output<int64_t>(4, {size}); };
  PinOutput(context, 3, shard.PlanExport(ids, LocatedOutputs(context, shard, false)));
}

void TopKOfHost(Context& context, CachedShard& shard) {
  const auto ids = [&](int64_t size) { return context.Output<int64_t>(4, {size}); };
  const Search search = SearchInput(context, 1, 5);
  PinOutput(context, 3, shard.PlanTopK(search, ids, LocatedOutputs(context, shard, false)));
}

void Upsert(Context& context, CachedShard& shard) {
  const Span<const int64_t> ids = context.Input<int64_t>(1);
  int32_t* const targets = context.Output<int32_t>(0, {ids.size});
  PinOutput(context, 1, shard.PlanUpsert(ids, MatrixInput(context, 2, "values"), targets));
}

void Unpin(Context& context, CachedShard& shard) {
  shard.CheckPin(context.Scalar<int64_t>(1, "a pin"));
}

void PlanUpdate(Context& context, CachedShard& shard) {
  std::vector<LookupContext> lookup_contexts;
  int64_t ids = 0;
  for (int i = 5; i < context.num_inputs(); ++i) {
    lookup_contexts.push_back(LookupContextInput(context, i, shard));
    ids += lookup_contexts.back().header->ids;
  }
  Require(ids < kMostBatchIds / 4, "an update cannot have ", ids, " ids");
  const StateLayout layout = LayoutInput(context, 1);
  const auto allocate = [&](int64_t rows) {
    return std::pair(context.Output<float>(1, {rows, shard.options().dim}),
                     context.Output<float>(2, {rows, layout.width()}));
  };
  const CachedUpdate update = shard.PlanUpdate(layout, context.Input<float>(3), lookup_contexts,
                                               context.Scalar<int64_t>(4, "padded") ? ids : 0,
                                               context.Output<int32_t>(0, {ids}), allocate);
  int index = 3;
  for (const std::vector<int32_t>* list :
       {&update.above, &update.above_state, &update.arriving, &update.leaving, &update.returning}) {
    std::copy(list->begin(), list->end(),
              context.Output<int32_t>(index++, {int64_t(list->size())}));
  }
  *context.Output<float>(8, {}) = update.step;
  PinOutput(context, 9, update.pin);
}

void ConfirmUpdate(Context& context, CachedShard& shard) {
  for (int i = 6; i < context.num_inputs(); ++i) LookupContextInput(context, i, shard);
  shard.ConfirmUpdate(context.Scalar<int64_t>(1, "a pin"), context.Scalar<int64_t>(2, "due"),
                      context.Input<int32_t>(3), context.Input<float>(4), context.Input<float>(5));
  for (int i = 6; i < context.num_inputs(); ++i) NoteRunOf(context.Input<int32_t>(i));
}

[[maybe_unused]] const bool kRegistered[] = {
    RegisterOp(
        {"MxrecCachedLocateLookup",
         {kHandle, "ids: int64", "counts: int64", "padding_id: int64", "padded: int64",
          "now: int64", "wall_clock: int64"},
         {"cache_slots: int32", "places: int32", "extras: float", "pin: int64", "context: int32"}},
        Kernel<Collective<OnShard<Lookup<true>>>>),
    RegisterOp(
        {"MxrecCachedUncountedLocateLookup",
         {kHandle, "ids: int64", "counts: int64", "padding_id: int64", "padded: int64"},
         {"cache_slots: int32", "places: int32", "extras: float", "pin: int64", "context: int32"}},
        Kernel<Collective<OnShard<Lookup<false>>>>),
    RegisterOp({"MxrecCachedLocateRead",
                {kHandle, "ids: int64", "counts: int64", "padding_id: int64", "padded: int64"},
                {"cache_slots: int32", "places: int32", "extras: float", "pin: int64"}},
               Kernel<Collective<OnShard<Read>>>),
    RegisterOp({"MxrecCachedLocatePlan",
                {kHandle, "context: int32", "clearings: int64", "padded: int64"},
                {"cache_slots: int32", "places: int32", "extras: float", "pin: int64"}},
               Kernel<Collective<BesidePlanner<ReadPlan>>>),
    RegisterOp(
        {"MxrecCachedLocateExport",
         {kHandle},
         {"cache_slots: int32", "places: int32", "extras: float", "pin: int64", "ids: int64"}},
        Kernel<OnShard<Export>>),
    RegisterOp({"MxrecCachedLocateSearch",
                {kHandle, "queries: float", "k: int32", "max_norm: float"},
                {"cache_slots: int32", "places: int32", "extras: float", "pin: int64", "ids: int64",
                 "scores: float", "best: int64"}},
               Kernel<Collective<OnShard<TopKOfHost>>>),
    RegisterOp({"MxrecCachedLocateUpsert",
                {kHandle, "ids: int64", "rows: float"},
                {"targets: int32", "pin: int64"}},
               Kernel<OnShard<Upsert>>),
    RegisterOp({"MxrecCachedUnpin", {kHandle, "pin: int64"}, {}},
               Kernel<Collective<BesidePlanner<Unpin>>>),
    RegisterOp(
        {"MxrecCachedLocateUpdate",
         {kHandle, "rule: uint8", "first_state: float", "hyper: float", "padded: int64",
          "contexts: N * int32"},
         {"inverse: int32", "values: float", "state: float", "above: int32", "above_state: int32",
          "arriving: int32", "leaving: int32", "returning: int32", "step: float", "pin: int64"},
         {"N: int >= 1"}},
        Kernel<Collective<BesidePlanner<PlanUpdate>>>),
    RegisterOp({"MxrecCachedEndUpdate",
                {kHandle, "pin: int64", "due: int64", "finite: int32", "values: float",
                 "state: float", "contexts: N * int32"},
                {},
                {"N: int >= 1"}},
               Kernel<Collective<BesidePlanner<ConfirmUpdate>>>),
};

}  // namespace
}  // namespace mxrec

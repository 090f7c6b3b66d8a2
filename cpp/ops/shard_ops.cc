// The ops on one shard, outside a training step. mxrec/backends/index.py calls them.
#include <algorithm>

#include "ops/handles.h"
#include "ops/inputs.h"

namespace mxrec {
namespace {

void Expect(Context& context, Shard& shard) { shard.Expect(LayoutInput(context, 1)); }

template <Origin kOrigin>
void Upsert(Context& context, Shard& shard) {
  shard.Upsert(context.Input<int64_t>(1), MatrixInput(context, 2, "values"), kOrigin);
}

void TakesWeights(Context& context, Shard& shard) {
  *context.Output<int64_t>(0, {}) = shard.TakesWeights();
}

void Reinitialize(Context& context, Shard& shard) {
  *context.Output<int64_t>(0, {}) = shard.Reinitialize();
}

void GetStats(Context& context, Shard& shard) {
  const Stats stats = shard.GetStats();
  std::copy(stats.begin(), stats.end(), context.Output<int64_t>(0, {int64_t{stats.size()}}));
}

void Describe(Context& context, Shard& shard) {
  static_assert(sizeof(Description) == 3 * sizeof(int64_t));
  const Span<const int64_t> ids = context.Input<int64_t>(1);
  shard.Describe(
      ids, static_cast<Description*>(context.Output(0, TF_INT64, sizeof(int64_t), {ids.size, 3})));
}

void MostUsed(Context& context, Shard& shard) {
  const std::vector<Usage> best = shard.MostUsed(context.Scalar<int64_t>(1, "k"));
  const Shape shape = {static_cast<int64_t>(best.size())};
  int64_t* ids = context.Output<int64_t>(0, shape);
  int64_t* counts = context.Output<int64_t>(1, shape);
  for (const Usage& usage : best) {
    *ids++ = usage.id;
    *counts++ = usage.count;
  }
}

void FindCommonTime(Context& context) {
  const std::optional<int64_t> time = CommonTime(context.Input<int64_t>(0), WallClock());
  Require(time.has_value(), "there must be at least one time");
  *context.Output<int64_t>(0, {}) = *time;
}

void Export(Context& context, Shard& shard) {
  shard.Export([&](int64_t size) {
    return std::pair(context.Output<int64_t>(0, {size}),
                     context.Output<float>(1, {size, shard.options().dim}));
  });
}

void Remove(Context& context, Shard& shard) { shard.Remove(context.Input<int64_t>(1)); }

void Clear(Context&, Shard& shard) { shard.Clear(); }

void Evict(Context& context, Shard& shard) {
  *context.Output<int64_t>(0, {}) = shard.Evict(Greatest(context, 1));
}

void Step(Context& context, Shard& shard) { *context.Output<int64_t>(0, {}) = shard.Step(); }

void Clock(Context& context, Shard& shard) { *context.Output<int64_t>(0, {}) = shard.Clock(); }

[[maybe_unused]] const bool kRegistered[] = {
    RegisterOp({"MxrecExpect", {kHandle, "rule: uint8", "first_state: float"}, {}},
               Kernel<OnShard<Expect>>),
    RegisterOp({"MxrecUpsert", {kHandle, "ids: int64", "rows: float"}, {}},
               Kernel<OnShard<Upsert<Origin::kUser>>>),
    RegisterOp({"MxrecUpsertWeights", {kHandle, "ids: int64", "rows: float"}, {}},
               Kernel<OnShard<Upsert<Origin::kWeights>>>),
    RegisterOp({"MxrecTakesWeights", {kHandle}, {"takes: int64"}}, Kernel<OnShard<TakesWeights>>),
    RegisterOp({"MxrecReinitialize", {kHandle}, {"restarted: int64"}},
               Kernel<OnShard<Reinitialize>>),
    RegisterOp({"MxrecCommonTime", {"times: int64"}, {"time: int64"}}, Kernel<FindCommonTime>),
    RegisterOp({"MxrecExport", {kHandle}, {"ids: int64", "rows: float"}}, Kernel<OnShard<Export>>),
    RegisterOp({"MxrecRemove", {kHandle, "ids: int64"}, {}}, Kernel<OnShard<Remove>>),
    RegisterOp({"MxrecClear", {kHandle}, {}}, Kernel<OnShard<Clear>>),
    RegisterOp({"MxrecEvict", {kHandle, "now: int64"}, {"evicted: int64"}}, Kernel<OnShard<Evict>>),
    RegisterOp({"MxrecStep", {kHandle}, {"step: int64"}}, Kernel<BesidePlanner<Step>>),
    RegisterOp({"MxrecClock", {kHandle}, {"now: int64"}}, Kernel<OnShard<Clock>>),
    RegisterOp({"MxrecDescribe", {kHandle, "ids: int64"}, {"records: int64"}},
               Kernel<OnShard<Describe>>),
    RegisterOp({"MxrecMostUsed", {kHandle, "k: int64"}, {"ids: int64", "counts: int64"}},
               Kernel<OnShard<MostUsed>>),
    RegisterOp({"MxrecStats", {kHandle}, {"stats: int64"}}, Kernel<OnShard<GetStats>>),
};

}  // namespace
}  // namespace mxrec

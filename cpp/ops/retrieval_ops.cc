// The ops that draw rows and that find the best ones. mxrec/backends/index.py calls them.
#include "core/table/top_k.h"
#include "ops/collective.h"
#include "ops/handles.h"
#include "ops/search.h"

namespace mxrec {
namespace {

void Sample(Context& context, Shard& shard) {
  const Span<const int64_t> bits = context.Input<int64_t>(1);
  const double total = shard.Sample({context.Scalar<float>(2, "power"), bits,
                                     context.Output<int64_t>(0, {bits.size}),
                                     context.Output<float>(1, {bits.size})});
  *context.Output<float>(2, {}) = total;
}

void TopKOfShard(Context& context, Shard& shard) { shard.TopK(SearchInput(context, 1, 0)); }

void TopKOfMatrix(Context& context) {
  const KernelScope scope;
  TopK(SearchInput(context, 2, 0), context.Input<int64_t>(0), MatrixInput(context, 1, "rows"));
}

[[maybe_unused]] const bool kRegistered[] = {
    RegisterOp({"MxrecSample",
                {kHandle, "bits: int64", "power: float"},
                {"ids: int64", "probabilities: float", "total: float"}},
               Kernel<Collective<OnShard<Sample>>>),
    RegisterOp({"MxrecSearch",
                {kHandle, "queries: float", "k: int32", "max_norm: float"},
                {"scores: float", "best: int64"}},
               Kernel<Collective<OnShard<TopKOfShard>>>),
    RegisterOp({"MxrecSearchMatrix",
                {"ids: int64", "rows: float", "queries: float", "k: int32", "max_norm: float"},
                {"scores: float", "best: int64"}},
               Kernel<Collective<TopKOfMatrix>>),
};

}  // namespace
}  // namespace mxrec

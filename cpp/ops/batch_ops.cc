// The ops on a batch that need no table: see core/batch/expand.h.
#include "core/base/threads.h"
#include "core/batch/expand.h"
#include "ops/collective.h"
#include "ops/inputs.h"

namespace mxrec {
namespace {

constexpr int64_t kMostOwners = 1 << 16;

void FindDistinct(Context& context) {
  const KernelScope scope;
  const Batch batch = BatchInput(context, 0);
  const int64_t owners = context.Scalar<int64_t>(3, "owners");
  Require(owners >= 1 && owners <= kMostOwners, "owners must be from 1 to ", kMostOwners, ", got ",
          owners);
  Distinct distinct(batch, owners);
  distinct.Write(
      context.Output<int64_t>(0, {distinct.size()}), context.Output<int64_t>(1, {distinct.size()}),
      context.Output<int32_t>(2, {batch.ids.size}), context.Output<int64_t>(3, {owners}));
}

// The three expanding ops begin with the same inputs.
struct Expansion {
  explicit Expansion(Context& context)
      : rows(MatrixInput(context, 0, "rows")),
        inverse(context.Input<int32_t>(1)),
        bags(inverse.size, context.Input<int64_t>(2), context.Input<float>(3)) {}

  KernelScope scope;
  Matrix rows;
  Span<const int32_t> inverse;
  Bags bags;
};

Matrix GradientInput(Context& context, const Expansion& in) {
  const Matrix gradient = MatrixInput(context, 4, "a gradient");
  Require(gradient.rows == in.bags.results() && gradient.dim == in.rows.dim,
          "a gradient must have shape [", in.bags.results(), ", ", in.rows.dim, "], got [",
          gradient.rows, ", ", gradient.dim, "]");
  return gradient;
}

void Forward(Context& context) {
  const Expansion in(context);
  Expand(in.rows, in.inverse, in.bags, context.Output<float>(0, {in.bags.results(), in.rows.dim}));
}

void RowsGradient(Context& context) {
  const Expansion in(context);
  ExpandRowsGradient(GradientInput(context, in), in.inverse, in.bags, in.rows.rows,
                     context.Output<float>(0, {in.rows.rows, in.rows.dim}));
}

void WeightsGradient(Context& context) {
  const Expansion in(context);
  ExpandWeightsGradient(GradientInput(context, in), in.rows, in.inverse, in.bags,
                        context.Output<float>(0, {in.inverse.size}));
}

OpSpec ExpandingOp(const char* name, bool takes_gradient) {
  OpSpec spec = {name,
                 {"rows: float", "inverse: int32", "splits: int64", "weights: float"},
                 {"result: float"},
                 {},
                 false};
  if (takes_gradient) spec.inputs.push_back("gradient: float");
  return spec;
}

[[maybe_unused]] const bool kRegistered[] = {
    RegisterOp({"MxrecDistinct",
                {"ids: int64", "counts: int64", "padding_id: int64", "owners: int64"},
                {"distinct_ids: int64", "distinct_counts: int64", "inverse: int32", "sizes: int64"},
                {},
                false},
               Kernel<Collective<FindDistinct>>),
    RegisterOp(ExpandingOp("MxrecExpand", false), Kernel<Collective<Forward>>),
    RegisterOp(ExpandingOp("MxrecExpandRowsGradient", true), Kernel<Collective<RowsGradient>>),
    RegisterOp(ExpandingOp("MxrecExpandWeightsGradient", true),
               Kernel<Collective<WeightsGradient>>),
};

}  // namespace
}  // namespace mxrec

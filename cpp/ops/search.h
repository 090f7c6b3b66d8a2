// The inputs and outputs that the ops of top-k share.
#pragma once

#include "core/base/memory.h"
#include "core/table/top_k.h"
#include "ops/inputs.h"

namespace mxrec {

inline constexpr int32_t kMostResults = 1 << 24;

// From the inputs `queries`, `k` and `max_norm`, and for the outputs `scores` and `best`.
inline Search SearchInput(Context& context, int input, int output) {
  const Matrix queries = MatrixInput(context, input, "queries");
  const int64_t k = context.Scalar<int32_t>(input + 1, "k");
  Require(k >= 1 && k <= kMostResults, "k and the ids that a query excludes must be 1 to ",
          kMostResults, " together, got ", k);
  RequireMemory(queries.rows * k * int64_t{sizeof(float) + sizeof(int64_t)}, "the result of top_k");
  return {queries, k, context.Scalar<float>(input + 2, "max_norm"),
          context.Output<float>(output, {queries.rows, k}),
          context.Output<int64_t>(output + 1, {queries.rows, k})};
}

}  // namespace mxrec

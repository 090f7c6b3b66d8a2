// Exact top-k: for each query, the rows that have the greatest inner products with it.
//
// Of equal scores the smaller id comes first. That order is total, so the result depends neither on
// the rows' slots nor on how threads share them. A score of NaN or minus infinity is never found.
#pragma once

#include <cstdint>
#include <vector>

#include "core/batch/expand.h"
#include "core/index/index.h"
#include "core/storage/host_rows.h"

namespace mxrec {

// What fills a result, with a score of minus infinity, where there are fewer than k rows.
inline constexpr int64_t kNoId = -1;

struct Search {
  Matrix queries;
  int64_t k;
  float max_norm;  // If above 0, a longer row is scaled down to it, as a lookup scales it.
  // Each has k places for each query.
  float* scores;
  int64_t* ids;
};

// Among the rows of a matrix.
void TopK(const Search& search, Span<const int64_t> ids, const Matrix& rows);

// Among some live slots of a store, in any of its tiers. No row changes its tier.
void TopK(const Search& search, const Index& index, const HostRows& store,
          std::vector<int32_t> slots);

}  // namespace mxrec

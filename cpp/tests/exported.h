// A shard's rows by id, for tests to compare.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "core/table/shard.h"

namespace mxrec {

using RowsById = std::map<int64_t, std::vector<float>>;

inline RowsById Exported(Shard& shard) {
  const int64_t dim = shard.options().dim;
  std::vector<int64_t> ids;
  std::vector<float> values;
  shard.Export([&](int64_t size) {
    ids.resize(size);
    values.resize(size * dim);
    return std::pair(ids.data(), values.data());
  });
  RowsById rows;
  for (size_t i = 0; i < ids.size(); ++i)
    rows[ids[i]].assign(&values[i * dim], &values[i * dim] + dim);
  return rows;
}

}  // namespace mxrec

// The inner products of many rows with many queries, of which only the high ones are wanted.
//
// A score is the sum of its products from the first column to the last, with no fused multiply-add.
// So it has the same bits at every SIMD level, and among any other rows and queries.
#pragma once

#include <cstdint>

namespace mxrec {

struct Scoring {
  const float* rows;
  int64_t row_count;
  const float* queries;
  int64_t query_count;
  int64_t dim;
  const float* thresholds;  // One for each query. They may rise whenever the sink is called.
};

class ScoreSink {
 public:
  // One query's scores of the `count` rows from `first_row` on. Some may be below its threshold.
  virtual void Take(int64_t query, int64_t first_row, const float* scores, int64_t count) = 0;

 protected:
  ~ScoreSink() = default;
};

// Gives the sink at least every score that is not below its query's threshold, on this thread.
void ScoreRows(const Scoring& scoring, ScoreSink& sink);

}  // namespace mxrec

// ScoreRows, for the level whose `Vector` and shuffles are defined before this.
//
// Rows are taken a tile at a time and transposed, so that each lane has one row and no sum crosses
// lanes. A tile stays in the cache while all queries pass over it, a few at once. Their sums stay
// in registers, and leave them only if one has reached its threshold.

constexpr int64_t kLanes = sizeof(Vector) / sizeof(float);
// With their operands, the sums of kQueries times kVectors must fit the level's registers.
constexpr int64_t kQueries = 4, kVectors = kLanes == 16 ? 4 : 2;
constexpr int64_t kTileRows = kVectors * kLanes;
static_assert(kTileRows <= kMostTileRows);

Vector Load(const float* from) {
  Vector value;
  std::memcpy(&value, from, sizeof(value));
  return value;
}
void Store(float* to, Vector value) { std::memcpy(to, &value, sizeof(value)); }

// tile[column * kTileRows + row] = rows[row * dim + column], with zeros after `count` rows.
void Transpose(const float* rows, int64_t count, int64_t dim, float* tile) {
  const int64_t in_fours = count == kTileRows ? dim - dim % 4 : 0;
  for (int64_t first = 0; first < kTileRows; first += kLanes) {
    for (int64_t column = 0; column < in_fours; column += 4) {
      // The processor does not see that these reads add up to one stream.
      const int64_t ahead = (first + kLanes) * dim + column * kLanes + kFloatsAhead;
      for (int64_t at = 0; at < 4 * kLanes; at += 16) PrefetchElement(rows, ahead + at);
      const float* const from = rows + first * dim + column;
      const Vector a = LoadFours(from, 4 * dim), b = LoadFours(from + dim, 4 * dim);
      const Vector c = LoadFours(from + 2 * dim, 4 * dim), d = LoadFours(from + 3 * dim, 4 * dim);
      float* const to = tile + column * kTileRows + first;
      Store(to, ZipLow(ZipLow(a, c), ZipLow(b, d)));
      Store(to + kTileRows, ZipHigh(ZipLow(a, c), ZipLow(b, d)));
      Store(to + 2 * kTileRows, ZipLow(ZipHigh(a, c), ZipHigh(b, d)));
      Store(to + 3 * kTileRows, ZipHigh(ZipHigh(a, c), ZipHigh(b, d)));
    }
  }
  for (int64_t column = in_fours; column < dim; ++column) {
    float* const to = tile + column * kTileRows;
    for (int64_t row = 0; row < count; ++row) to[row] = rows[row * dim + column];
    for (int64_t row = count; row < kTileRows; ++row) to[row] = 0;
  }
}

// Scores the tile that begins at `first_row`, for some queries from `first_query` on. Sum i is that
// of query i / kVectors and vector i % kVectors. Older compilers would not unroll loops over them.
template <int... i>
void ScoreTile(const Scoring& in, const float* tile, int64_t first_row, int64_t first_query,
               ScoreSink& sink, std::integer_sequence<int, i...>) {
  const int64_t dim = in.dim;
  const float* const queries = in.queries + first_query * dim;
  Vector sums[sizeof...(i)];
  ((sums[i] = Vector{}), ...);
  for (int64_t column = 0; column < dim; ++column, tile += kTileRows) {
    ((sums[i] += Load(tile + i % kVectors * kLanes) * queries[i / kVectors * dim + column]), ...);
  }

  const float* const thresholds = in.thresholds + first_query;
  uint32_t reached = ((uint32_t{AnyAtLeast(sums[i], thresholds[i / kVectors])} << i) | ...);
  if (reached == 0) return;
  float scores[sizeof...(i) * kLanes];
  (Store(scores + i * kLanes, sums[i]), ...);
  for (; reached != 0; reached &= reached - 1) {
    const int64_t at = __builtin_ctz(reached), row = first_row + at % kVectors * kLanes;
    if (row >= in.row_count) continue;
    const int64_t count = std::min(kLanes, in.row_count - row);
    sink.Take(first_query + at / kVectors, row, scores + at * kLanes, count);
  }
}

void Score(const Scoring& in, float* tile, ScoreSink& sink) {
  for (int64_t row = 0; row < in.row_count; row += kTileRows) {
    Transpose(in.rows + row * in.dim, std::min(kTileRows, in.row_count - row), in.dim, tile);
    int64_t query = 0;
    for (; query + kQueries <= in.query_count; query += kQueries) {
      ScoreTile(in, tile, row, query, sink, std::make_integer_sequence<int, kQueries * kVectors>());
    }
    for (; query < in.query_count; ++query) {
      ScoreTile(in, tile, row, query, sink, std::make_integer_sequence<int, kVectors>());
    }
  }
}

// The kernels for rows that are stored as bfloat16. Their arithmetic is that of float32 rows.
//
// An update rounds stochastically: it adds 16 random bits below those that are kept, and cuts. So
// a number's mean is its float32 value, and steps that are too small for the format still add up.

using Words = uint32_t __attribute__((vector_size(sizeof(Vector))));

template <class V>
V LoadWide(Lanes<V> lanes, const Bfloat16* row) {
  if constexpr (sizeof(V) == sizeof(Vector)) {
    return Widen(row + lanes.at);
  } else if constexpr (sizeof(V) == sizeof(float)) {
    return ToFloat(row[lanes.at]);
  } else {
    V wide = {};
    for (size_t j = 0; j < sizeof(V) / sizeof(float); ++j) wide[j] = ToFloat(row[lanes.at + j]);
    return wide;
  }
}

// Column j gets the upper half of `offset + j * stride`. With both of those random, any two columns
// get independent bits, and a vector of them costs one addition.
class Noise {
 public:
  explicit Noise(uint64_t key) : offset_(key), stride_(key >> 32) {
    Words lane = {};
    for (int j = 0; j < kLanes; ++j) lane[j] = j;
    first_ = offset_ + lane * stride_;
  }

  // Rounds `size` numbers, which begin at that column of a row and its state.
  void Round(const float* from, int64_t size, uint32_t column, Bfloat16* to) const {
    int64_t j = 0;
    for (Words noise = first_ + column * stride_; j + kLanes <= size; j += kLanes) {
      Words bits;
      std::memcpy(&bits, from + j, sizeof(bits));
      bits += noise >> 16;
      Vector noisy;
      std::memcpy(&noisy, &bits, sizeof(bits));
      StoreUpperHalves(to + j, noisy);
      noise += uint32_t{kLanes} * stride_;
    }
    for (; j < size; ++j) {
      uint32_t bits;
      std::memcpy(&bits, from + j, sizeof(bits));
      to[j] = (bits + ((offset_ + (column + uint32_t(j)) * stride_) >> 16)) >> 16;
    }
  }

 private:
  uint32_t offset_, stride_;
  Words first_;
};

inline __attribute__((always_inline)) void PrefetchRow(const Bfloat16* row, int64_t size) {
  for (int64_t at = 0; at < size; at += 2 * kLineFloats) Prefetch(row + at);
  if (size % (2 * kLineFloats) != 0) Prefetch(row + size - 1);
}

// Calls use(load), where load(lanes) gives columns of the i-th row. The fills are float32.
template <class Width, class Use>
inline __attribute__((always_inline)) void WithRow(const RowSource& source, Span<const int32_t> at,
                                                   int64_t i, Width dim, const Use& use) {
  const Bfloat16* const rows = static_cast<const Bfloat16*>(source.rows);
  const int64_t next = i + RowsAhead(dim / 2);
  if (next < at.size && at[next] >= 0) PrefetchRow(rows + at[next] * int64_t{dim}, dim);
  if (at[i] < 0) {
    const float* const fill = source.fills + (2 + at[i]) * int64_t{dim};
    use([fill](auto lanes) { return lanes.Load(fill); });
  } else {
    const Bfloat16* const row = rows + at[i] * int64_t{dim};
    use([row](auto lanes) { return LoadWide(lanes, row); });
  }
}

__attribute__((flatten)) void GatherBfloat16(const RowSource& from, Span<const int32_t> at,
                                             float* out, bool stream) {
  const RowSource source = from;
  stream &= source.dim % kLineFloats == 0 && reinterpret_cast<uintptr_t>(out) % 64 == 0;
  WithWidth(source.dim, [&](auto dim) {
    for (int64_t i = 0; i < at.size; ++i) {
      float* const to = out + i * dim;
      WithRow(source, at, i, dim, [&](auto load) {
        if (stream) {
          for (int64_t j = 0; j < dim; j += kLanes) Stream(to + j, load(Lanes<Vector>{j}));
        } else {
          ForLanes(0, dim, [&](auto lanes) { lanes.Store(to, load(lanes)); });
        }
      });
    }
  });
  if (stream) EndStreaming();
}

__attribute__((flatten)) void PoolBfloat16(const RowSource& from, const int32_t* numbers,
                                           const float* weights, Span<const int64_t> splits,
                                           float* out) {
  const RowSource source = from;
  const Span<const int32_t> at(numbers, splits[splits.size - 1] - splits[0]);
  int64_t dim = source.dim;
  std::fill_n(out, (splits.size - 1) * dim, 0.0f);
  for (int64_t bag = 0, i = 0; bag + 1 < splits.size; ++bag, out += dim) {
    for (; i < splits[bag + 1] - splits[0]; ++i) {
      const float weight = weights == nullptr ? 1 : weights[i];
      WithRow(source, at, i, dim, [&](auto load) {
        ForLanes(0, dim,
                 [&](auto lanes) { lanes.Store(out, lanes.Load(out) + weight * load(lanes)); });
      });
    }
  }
}

// The check fails if a widened row or its state is not finite, or could round up to infinity.
template <class Rule>
void AddToCheck(const float* wide, int64_t dim, FiniteCheck& check) {
  constexpr float kOneUnitMore = 1 + 0x1p-7f;
  ForLanes(0, (1 + Rule::kVectors) * dim,
           [&](auto at) { check.Add(at.Load(wide) * kOneUnitMore * 0); });
  for (int64_t s = 0; s < Rule::kScalars; ++s) check.Add(wide[(1 + Rule::kVectors) * dim + s] * 0);
}

// A run of rows is widened into the first-level cache and stepped there, and a row goes back only
// if it has proved finite. The state's scalars stay float32, as one of them counts steps.
template <class Rule>
__attribute__((flatten)) int64_t UpdateBfloat16(const RowUpdate& update) {
  const Rule rule(update.hyper, update.step);
  const Span<const int32_t> slots = update.slots;
  int64_t dim = update.dim;
  int64_t vectors = Rule::kVectors * dim;
  const int64_t width = vectors + 2 * Rule::kScalars;
  const int64_t ahead = RowsAhead((dim + width) / 2);
  Bfloat16* const rows = static_cast<Bfloat16*>(update.rows);
  Bfloat16* const states = static_cast<Bfloat16*>(update.state);
  const auto prefetch = [&](int64_t i) {
    if (i >= slots.size || slots[i] < 0) return;
    PrefetchRow(rows + slots[i] * dim, dim);
    PrefetchRow(states + slots[i] * width, width);
  };
  for (int64_t i = 0; i < ahead; ++i) prefetch(i);

  alignas(64) float widened[(1 + Rule::kVectors) * kMostDim + Rule::kScalars];
  const int64_t stride = dim + vectors + Rule::kScalars;
  const int64_t run = std::size(widened) / stride;
  int64_t skipped = 0;
  for (int64_t begin = 0; begin < slots.size; begin += run) {
    const int64_t end = std::min(begin + run, slots.size);
    FiniteCheck check;
    for (int64_t i = begin; i < end; ++i) {
      prefetch(i + ahead);
      if (slots[i] < 0) continue;
      const Bfloat16* const row = rows + slots[i] * dim;
      const Bfloat16* const state = states + slots[i] * width;
      float* const wide = widened + (i - begin) * stride;
      ForLanes(0, dim, [&](auto at) { at.Store(wide, LoadWide(at, row)); });
      ForLanes(0, vectors, [&](auto at) { at.Store(wide + dim, LoadWide(at, state)); });
      if (Rule::kScalars > 0)
        std::memcpy(wide + dim + vectors, state + vectors, 4 * Rule::kScalars);
      rule.Apply(wide, wide + dim, update.gradients + i * dim, dim);
    }
    for (int64_t i = begin; i < end; ++i) {
      if (slots[i] >= 0) AddToCheck<Rule>(widened + (i - begin) * stride, dim, check);
    }
    const bool all_finite = check.Holds();
    for (int64_t i = begin; i < end; ++i) {
      if (slots[i] < 0) continue;
      const float* const wide = widened + (i - begin) * stride;
      if (!all_finite) {
        FiniteCheck own;
        AddToCheck<Rule>(wide, dim, own);
        if (!own.Holds()) {
          ++skipped;
          continue;
        }
      }
      Bfloat16* const state = states + slots[i] * width;
      const Noise noise(update.keys[i]);
      noise.Round(wide, dim, 0, rows + slots[i] * dim);
      noise.Round(wide + dim, vectors, dim, state);
      if (Rule::kScalars > 0)
        std::memcpy(state + vectors, wide + dim + vectors, 4 * Rule::kScalars);
    }
  }
  return skipped;
}

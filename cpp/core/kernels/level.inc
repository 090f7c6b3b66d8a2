// The body of one SIMD level: see kernels.h for what each function does.

namespace {

#include "core/kernels/lanes.inc"
// These use lanes.inc.
#include "core/kernels/bfloat16.inc"
#include "core/kernels/random.inc"
#include "core/kernels/rules.inc"

inline const float* RowAt(const RowSource& source, int32_t at, int64_t dim) {
  const uintptr_t rows = reinterpret_cast<uintptr_t>(source.rows);
  const uintptr_t fills = reinterpret_cast<uintptr_t>(source.fills + 2 * dim);
  return reinterpret_cast<const float*>((at < 0 ? fills : rows) +
                                        at * dim * int64_t{sizeof(float)});
}

void Gather(const RowSource& from, Span<const int32_t> at, float* out, bool stream) {
  if (from.bfloat16) return GatherBfloat16(from, at, out, stream);
  WithWidth(from.dim, [&, source = from](auto dim) {
    const int64_t ahead = RowsAhead(dim);
    const auto each_row = [&](const auto& copy) {
      for (int64_t i = -ahead; i < at.size; ++i) {
        if (i + ahead < at.size) PrefetchRow(RowAt(source, at[i + ahead], dim), dim);
        if (i >= 0) copy(RowAt(source, at[i], dim), out + i * dim);
      }
    };
    if (stream && dim % kLineFloats == 0 && reinterpret_cast<uintptr_t>(out) % 64 == 0) {
      each_row([&](const float* row, float* to) {
        for (int64_t j = 0; j < dim; j += kLanes) Stream(to + j, Lanes<Vector>{j}.Load(row));
      });
      EndStreaming();
    } else {
      each_row([&](const float* row, float* to) {
        ForLanes(0, dim, [&](auto lanes) { lanes.Store(to, lanes.Load(row)); });
      });
    }
  });
}

// Calls body(scale), where scale(i, x) is x times the i-th weight if there are weights.
template <class Body>
void WithWeights(const float* weights, const Body& body) {
  if (weights == nullptr) return body([](int64_t, auto x) { return x; });
  body([weights](int64_t i, auto x) { return weights[i] * x; });
}

template <class Width, class Weigh>
void PoolBags(RowSource source, Width dim, const int32_t* at, Weigh weigh,
              Span<const int64_t> splits, float* out) {
  const int64_t size = splits[splits.size - 1] - splits[0];
  const int64_t ahead = RowsAhead(dim);
  const auto row = [&](int64_t i, int64_t column) {
    if (column == 0 && i + ahead < size) PrefetchRow(RowAt(source, at[i + ahead], dim), dim);
    return RowAt(source, at[i], dim);
  };
  for (int64_t bag = 0; bag + 1 < splits.size; ++bag, out += dim) {
    const int64_t begin = splits[bag] - splits[0];
    const int64_t end = splits[bag + 1] - splits[0];
    int64_t column = 0;
    for (; column + 4 * kLanes <= dim; column += 4 * kLanes) {  // Four sums stay in registers.
      Vector sums[4] = {};
      for (int64_t i = begin; i < end; ++i) {
        const float* values = row(i, column) + column;
        for (int k = 0; k < 4; ++k) sums[k] += weigh(i, Lanes<Vector>{k * kLanes}.Load(values));
      }
      for (int k = 0; k < 4; ++k) Lanes<Vector>{column + k * kLanes}.Store(out, sums[k]);
    }
    ForLanes(column, dim, [&](auto lanes) {
      decltype(lanes.Load(out)) sum = {};
      for (int64_t i = begin; i < end; ++i) sum += weigh(i, lanes.Load(row(i, lanes.at)));
      lanes.Store(out, sum);
    });
  }
}

void Pool(const RowSource& source, const int32_t* at, const float* weights,
          Span<const int64_t> splits, float* out) {
  if (source.bfloat16) return PoolBfloat16(source, at, weights, splits, out);
  WithWidth(source.dim, [&](auto dim) {
    WithWeights(weights, [&](auto weigh) { PoolBags(source, dim, at, weigh, splits, out); });
  });
}

template <class Width, class Weigh>
void AddRows(const float* rows, Width dim, Span<const int32_t> from, const int32_t* to, Weigh weigh,
             float* out) {
  const int64_t ahead = RowsAhead(dim);
  for (int64_t i = -ahead; i < from.size; ++i) {
    if (i + ahead < from.size) PrefetchRow(rows + from[i + ahead] * int64_t{dim}, dim);
    if (i < 0) continue;
    const float* row = rows + from[i] * int64_t{dim};
    float* sum = out + to[i] * int64_t{dim};
    ForLanes(0, dim,
             [&](auto lanes) { lanes.Store(sum, lanes.Load(sum) + weigh(i, lanes.Load(row))); });
  }
}

void ScatterAdd(const float* rows, int64_t width, Span<const int32_t> from, const int32_t* to,
                const float* weights, float* out) {
  WithWidth(width, [&](auto dim) {
    WithWeights(weights, [&](auto weigh) { AddRows(rows, dim, from, to, weigh, out); });
  });
}

// The wide product is taken in halves, which vectors can do.
void ScaleHashes(Span<const int64_t> ids, uint32_t size, int32_t* out) {
  for (int64_t i = 0; i < ids.size; ++i) {
    const uint64_t hash = Mix(ids[i]);
    out[i] = ((hash >> 32) * size + ((hash & 0xffffffff) * size >> 32)) >> 32;
  }
}

bool AllFinite(const float* values, int64_t size) {
  uint32_t greatest = 0;
  for (int64_t i = 0; i < size; ++i) {
    uint32_t bits;
    std::memcpy(&bits, values + i, sizeof(bits));
    bits &= 0x7fffffff;
    greatest = bits > greatest ? bits : greatest;
  }
  return greatest < 0x7f800000;
}

// Puts back those of some rows that are no longer finite, and counts them. `before` has a row and
// its state for each slot.
__attribute__((noinline, cold)) int64_t Undo(const RowUpdate& update, Span<const int32_t> slots,
                                             int64_t width, const float* before) {
  const int64_t dim = update.dim;
  int64_t undone = 0;
  for (int64_t i = 0; i < slots.size; ++i, before += dim + width) {
    if (slots[i] < 0) continue;
    float* const row = static_cast<float*>(update.rows) + slots[i] * dim;
    float* const state = static_cast<float*>(update.state) + slots[i] * width;
    if (AllFinite(row, dim) && AllFinite(state, width)) continue;
    std::copy_n(before, dim, row);
    std::copy_n(before + dim, width, state);
    ++undone;
  }
  return undone;
}

// Rows change in place. Their old values wait in the first-level cache until a run of them has
// proved finite, which takes one branch for the run.
template <class Rule, class Width>
__attribute__((flatten, noinline)) int64_t UpdateRows(const RowUpdate& update, Width dim) {
  const Rule rule(update.hyper, update.step);
  const Span<const int32_t> slots = update.slots;
  const int64_t width = Rule::kVectors * dim + Rule::kScalars;
  const int64_t ahead = RowsAhead(dim + width);
  float* const rows = static_cast<float*>(update.rows);
  float* const states = static_cast<float*>(update.state);
  const float* const gradients = update.gradients;
  const auto prefetch = [&](int64_t i) __attribute__((always_inline)) {
    if (i >= slots.size || slots[i] < 0) return;
    PrefetchRow(rows + slots[i] * dim, dim);
    PrefetchRow(states + slots[i] * width, width);
  };
  for (int64_t i = 0; i < ahead; ++i) prefetch(i);

  alignas(64) float before[(1 + Rule::kVectors) * kMostDim + Rule::kScalars];
  const int64_t run = std::size(before) / (dim + width);
  int64_t undone = 0;
  for (int64_t begin = 0; begin < slots.size; begin += run) {
    const int64_t end = std::min(begin + run, slots.size);
    FiniteCheck check;
    for (int64_t i = begin; i < end; ++i) {
      prefetch(i + ahead);
      if (slots[i] < 0) continue;
      float* const row = rows + slots[i] * dim;
      float* const state = states + slots[i] * width;
      float* const kept = before + (i - begin) * (dim + width);
      ForLanes(0, dim, [&](auto at) {
        at.Store(kept, at.Load(row));
        for (int64_t v = 0; v < Rule::kVectors; ++v) {
          at.Store(kept + (v + 1) * dim, at.Load(state + v * dim));
        }
      });
      for (int64_t s = width - Rule::kScalars; s < width; ++s) kept[dim + s] = state[s];
      rule.Apply(row, state, gradients + i * dim, dim);
      ForLanes(0, dim, [&](auto at) {
        auto zeros = at.Load(row) * 0;
        for (int64_t v = 0; v < Rule::kVectors; ++v) zeros *= at.Load(state + v * dim);
        check.Add(zeros);
      });
      for (int64_t s = width - Rule::kScalars; s < width; ++s) check.Add(state[s] * 0);
    }
    if (!check.Holds()) undone += Undo(update, {slots.data + begin, end - begin}, width, before);
  }
  return undone;
}

template <class Rule>
int64_t Update(const RowUpdate& update) {
  int64_t undone = 0;
  WithWidth(update.dim, [&](auto dim) { undone = UpdateRows<Rule>(update, dim); });
  return undone;
}

template <class... Rule>
struct RuleKernels {
  static constexpr RuleKernel kAll[] = {{Rule::kName, Rule::kHyper, Rule::kVectors, Rule::kScalars,
                                         Rule::Fault, Update<Rule>, UpdateBfloat16<Rule>}...};
};
constexpr auto& kRules = AllRules<RuleKernels>::kAll;

}  // namespace

const Kernels kKernels = {kLevel,     Gather,      Pool,
                          ScatterAdd, Dot,         AllFinite,
                          RandomRow,  ScaleHashes, {kRules, std::size(kRules)}};

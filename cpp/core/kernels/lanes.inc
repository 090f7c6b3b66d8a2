// Loops over a row that are written once and run on the widest vectors that fit.

constexpr int64_t kLanes = sizeof(Vector) / sizeof(float);
constexpr int64_t kLineFloats = 16;

float Sqrt(float x) { return std::sqrt(x); }

// Some adjacent columns, from `at` on. V is a vector type or float.
template <class V>
struct Lanes {
  int64_t at;

  V Load(const float* row) const {
    V value;
    std::memcpy(&value, row + at, sizeof(V));
    return value;
  }
  void Store(float* row, V value) const { std::memcpy(row + at, &value, sizeof(V)); }
};

// Calls body(lanes) to cover the columns [at, end).
template <class Body>
inline __attribute__((always_inline)) void ForLanes(int64_t at, int64_t end, const Body& body) {
  for (; at + kLanes <= end; at += kLanes) body(Lanes<Vector>{at});
  if (at == end) return;
  if constexpr (kLanes > 8) {
    if (at + 8 <= end) {
      body(Lanes<std::conditional_t<(kLanes > 8), Lanes8, Vector>>{at});
      at += 8;
    }
  }
  if (kLanes > 4 && at + 4 <= end) {
    body(Lanes<Lanes4>{at});
    at += 4;
  }
  for (int64_t rest = (end - at) & 3; rest > 0; --rest) body(Lanes<float>{end - rest});
}

// Zero times a number is zero only if the number is finite. This sums such products, with no
// branch.
class FiniteCheck {
 public:
  template <class V>
  void Add(V zeros) {
    if constexpr (sizeof(V) == sizeof(Vector)) {
      wide_ += zeros;
    } else if constexpr (sizeof(V) == sizeof(float)) {
      single_ += zeros;
    } else {
      for (size_t at = 0; at < sizeof(V); at += sizeof(Lanes4)) {
        Lanes4 four;
        std::memcpy(&four, reinterpret_cast<const char*>(&zeros) + at, sizeof(four));
        narrow_ += four;
      }
    }
  }

  bool Holds() {
    Lanes4 fours[kLanes / 4];
    std::memcpy(fours, &wide_, sizeof(fours));
    for (const Lanes4& four : fours) narrow_ += four;
    return (narrow_[0] + narrow_[1]) + (narrow_[2] + narrow_[3]) + single_ == 0;
  }

 private:
  Vector wide_ = {};
  Lanes4 narrow_ = {};
  float single_ = 0;
};

// Calls body(dim), with a constant for the commonest widths so that their loops unroll.
template <class Body>
void WithWidth(int64_t dim, const Body& body) {
  if (dim == 16) return body(std::integral_constant<int64_t, 16>{});
  if (dim == 32) return body(std::integral_constant<int64_t, 32>{});
  if (dim == 64) return body(std::integral_constant<int64_t, 64>{});
  body(dim);
}

inline __attribute__((always_inline)) void PrefetchRow(const float* row, int64_t size) {
  for (int64_t at = 0; at < size; at += kLineFloats) Prefetch(row + at);
  if (size % kLineFloats != 0) Prefetch(row + size - 1);
}

// How many rows of this width to prefetch ahead, to keep about as many cache lines in flight.
int64_t RowsAhead(int64_t size) { return std::max<int64_t>(320 * kLineFloats / (size + 16), 2); }

// Column j adds to partial sum j mod 16 at every level, so that they all round alike.
float Dot(const float* a, const float* b, int64_t dim) {
  float sums[16] = {};
  ForLanes(0, dim, [&](auto lanes) {
    const decltype(lanes) sum{lanes.at % 16};
    sum.Store(sums, sum.Load(sums) + lanes.Load(a) * lanes.Load(b));
  });
  const auto quarter = [&](int64_t at) { return Lanes<Lanes4>{at}.Load(sums); };
  const Lanes4 sum = (quarter(0) + quarter(8)) + (quarter(4) + quarter(12));
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

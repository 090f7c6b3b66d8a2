#include "core/table/top_k.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>
#include <optional>
#include <shared_mutex>

#include "core/base/error.h"
#include "core/base/threads.h"
#include "core/kernels/scoring.h"
#include "core/table/shard.h"

namespace mxrec {
namespace {

constexpr int64_t kRowsAtOnce = 2048;
constexpr int64_t kQueriesAtOnce = 4096;  // Each thread has a shortlist for each of these.
constexpr float kNoScore = -std::numeric_limits<float>::infinity();

struct Scored {
  float score;
  int64_t id;

  // Whether it comes earlier in a result.
  bool operator<(const Scored& other) const {
    return score > other.score || (score == other.score && id < other.id);
  }
};

void KeepBest(std::vector<Scored>& list, int64_t k) {
  if (static_cast<int64_t>(list.size()) < k) return;
  std::nth_element(list.begin(), list.begin() + k - 1, list.end());
  list.resize(k);
}

// One thread's best rows so far, for each query. A list grows to twice k and is then cut back,
// which raises the threshold that further rows must reach. `IdOf` gives the id at a place, if any.
template <class IdOf>
class Shortlists final : public ScoreSink {
 public:
  Shortlists(const Matrix& queries, int64_t k, const IdOf& id_of)
      : queries_(queries),
        k_(k),
        id_of_(id_of),
        lists_(queries.rows),
        thresholds_(queries.rows, kNoScore),
        ids_at_thresholds_(queries.rows, INT64_MIN) {}

  // For the rows of the places [begin, end).
  void Add(const float* rows, int64_t begin, int64_t end) {
    first_place_ = begin;
    ScoreRows({rows, end - begin, queries_.data, queries_.rows, queries_.dim, thresholds_.data()},
              *this);
  }

  const std::vector<Scored>& of(int64_t query) const { return lists_[query]; }

 private:
  void Take(int64_t query, int64_t first_row, const float* scores, int64_t count) override {
    std::vector<Scored>& list = lists_[query];
    const Scored last = {thresholds_[query], ids_at_thresholds_[query]};
    for (int64_t i = 0; i < count; ++i) {
      if (!(scores[i] >= last.score)) continue;
      const std::optional<int64_t> id = id_of_(first_place_ + first_row + i);
      if (id && Scored{scores[i], *id} < last) list.push_back({scores[i], *id});
    }
    if (static_cast<int64_t>(list.size()) < 2 * k_) return;
    KeepBest(list, k_);
    thresholds_[query] = list.back().score;
    ids_at_thresholds_[query] = list.back().id;
  }

  const Matrix queries_;
  const int64_t k_;
  const IdOf& id_of_;
  std::vector<std::vector<Scored>> lists_;
  std::vector<float> thresholds_;
  std::vector<int64_t> ids_at_thresholds_;
  int64_t first_place_ = 0;
};

// `out` may be `rows`.
const float* WithinNorm(const Matrix& rows, float max_norm, float* out) {
  const auto dot = ActiveKernels().dot;
  for (int64_t i = 0; i < rows.rows; ++i) {
    const float* const row = rows.data + i * rows.dim;
    const float factor = max_norm / std::max(max_norm, std::sqrt(dot(row, row, rows.dim)));
    for (int64_t j = 0; j < rows.dim; ++j) out[i * rows.dim + j] = row[j] * factor;
  }
  return out;
}

void Write(std::vector<Scored> list, const Search& search, int64_t query) {
  KeepBest(list, search.k);
  std::sort(list.begin(), list.end());
  list.resize(search.k, {kNoScore, kNoId});
  for (int64_t i = 0; i < search.k; ++i) {
    search.scores[query * search.k + i] = list[i].score;
    search.ids[query * search.k + i] = list[i].id;
  }
}

// Searches `size` places. `read(begin, end, room)` gives their rows, and may put those in `room`.
template <class Read, class IdOf>
void Scan(const Search& search, int64_t dim, int64_t size, const Read& read, const IdOf& id_of) {
  Require(search.queries.dim == dim, "queries must have ", dim, " columns like its rows, got ",
          search.queries.dim);
  const int64_t tasks = std::min<int64_t>(Cores(), size / kRowsAtOnce + 1);
  for (int64_t first = 0; first < search.queries.rows; first += kQueriesAtOnce) {
    const int64_t count = std::min(kQueriesAtOnce, search.queries.rows - first);
    const Matrix queries = {search.queries.data + first * dim, count, dim};
    std::vector<Shortlists<IdOf>> shortlists(tasks, {queries, search.k, id_of});
    std::atomic<int64_t> next{0};
    ParallelFor(tasks, size, [&](int64_t task) {
      const Buffer<float> room(kRowsAtOnce * dim);
      for (int64_t begin; (begin = next.fetch_add(kRowsAtOnce)) < size;) {
        const int64_t end = std::min(begin + kRowsAtOnce, size);
        const float* rows = read(begin, end, room.data());
        if (search.max_norm > 0) {
          rows = WithinNorm({rows, end - begin, dim}, search.max_norm, room.data());
        }
        shortlists[task].Add(rows, begin, end);
      }
    });
    ParallelFor(count, count * search.k, [&](int64_t query) {
      std::vector<Scored> all;
      for (const Shortlists<IdOf>& own : shortlists) Append(all, own.of(query));
      Write(std::move(all), search, first + query);
    });
  }
}

}  // namespace

void TopK(const Search& search, Span<const int64_t> ids, const Matrix& rows) {
  Require(ids.size == rows.rows, "got ", ids.size, " ids for ", rows.rows, " rows");
  Scan(
      search, rows.dim, rows.rows,
      [&](int64_t begin, int64_t, float*) { return rows.data + begin * rows.dim; },
      [&](int64_t place) { return std::optional(ids[place]); });
}

void TopK(const Search& search, const Index& index, const HostRows& store,
          std::vector<int32_t> slots) {
  slots = store.InReadingOrder(std::move(slots));
  const auto read = [&](int64_t begin, int64_t end, float* room) {
    store.Get({&slots[begin], end - begin}, room, nullptr);
    return room;
  };
  Scan(search, store.format().values.size(), slots.size(), read,
       [&](int64_t place) { return std::optional(index.rows()[slots[place]].id); });
}

void Shard::TopK(const Search& search) {
  const HostRows& rows = store<HostRows>();
  const std::shared_lock<FairLock> guard(lock_);
  CheckLoaded();
  const IdMap<RowRecord>& records = index_.rows();
  const float* const matrix = rows.matrix();
  if (matrix == nullptr) return mxrec::TopK(search, index_, rows, records.LiveSlots());
  // In place, and so with the free slots, which matter only if they score high.
  Scan(
      search, options_.dim, records.slot_end(),
      [&](int64_t begin, int64_t, float*) { return matrix + begin * options_.dim; },
      [&](int64_t slot) {
        return records.live().Has(slot) ? std::optional(records[slot].id) : std::nullopt;
      });
}

}  // namespace mxrec

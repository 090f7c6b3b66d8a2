// Which rows an index gives up: cold ones when it is asked to, and the least used for new ids.
#include <algorithm>

#include "core/base/threads.h"
#include "core/index/index.h"
#include "core/index/ranked.h"

namespace mxrec {
namespace {

constexpr int64_t kSamplesPerVictim = 5;
constexpr int64_t kFewestSamples = 64;
constexpr int64_t kVictimsPerStripe = 256;
// A search for cold rows takes this many ranges of slots at a time, and has as many stripes.
constexpr int64_t kColdTasks = 64;
constexpr int64_t kSlotsPerColdTask = 16384;
static_assert(kSlotsPerColdTask % 64 == 0, "Collect takes whole words");

}  // namespace

int64_t Index::EvictRows(const Window& window, const Stripes<int32_t>& slots) {
  const int64_t before = rows_.size();
  rows_.EraseAll(window, slots);
  const int64_t evicted = before - rows_.size();
  counters_.evicted += evicted;
  epoch_ += evicted;
  return evicted;
}

int64_t Index::Evict(std::optional<int64_t> now) {
  if (options_.max_cold_secs == 0) return 0;
  const int64_t time = now ? *now : Clock();
  int64_t evicted = 0;
  for (int64_t first = 0; first < rows_.slot_end(); first += kColdTasks * kSlotsPerColdTask) {
    const int64_t size = std::min(rows_.slot_end() - first, kColdTasks * kSlotsPerColdTask);
    std::vector<Stripes<int32_t>> found((size - 1) / kSlotsPerColdTask + 1);
    ParallelRanges(size, kSlotsPerColdTask, size, [&](int64_t begin, int64_t end) {
      std::vector<int32_t> live;
      rows_.live().Collect(first + begin, first + end, kSlotsPerColdTask, live);
      Stripes<int32_t> own(kColdTasks);
      for (const int32_t slot : live) {
        const RowRecord& row = rows_[slot];
        const bool cold = time > row.time && uint64_t(time) - row.time > options_.max_cold_secs;
        if (cold && !pins_.Holds(slot)) own[Scale(Mix(row.id), kColdTasks)].push_back(slot);
      }
      found[begin / kSlotsPerColdTask] = std::move(own);
    });
    Stripes<int32_t> cold(kColdTasks);
    ParallelFor(kColdTasks, size, [&](int64_t stripe) {
      for (const Stripes<int32_t>& some : found) Append(cold[stripe], some[stripe]);
    });
    evicted += EvictRows(rows_.all_buckets(), cold);
  }
  return evicted;
}

// Frees up to `wanted` of the `spare` rows, which are neither pinned nor read by the current
// lookup. Each stripe of a sample gives its share of them.
void Index::Replace(int64_t wanted, int64_t spare, Turnover& turnover) {
  for (int64_t victims = std::min(wanted, spare); victims > 0;) {
    const int64_t samples = std::max(victims * kSamplesPerVictim, kFewestSamples);
    const Window window = rows_.NextWindow(1.0 * samples / spare, counters_.row_hand);
    const int64_t stripes = victims / kVictimsPerStripe + 1;
    Stripes<int32_t> slots(stripes);
    Stripes<int64_t> ids(stripes);
    ParallelFor(stripes, 2 * samples, [&](int64_t stripe) {
      slots[stripe] = LeastUsed(window.Stripe(stripe, stripes), (victims + stripe) / stripes);
      std::vector<int64_t> own;
      own.reserve(slots[stripe].size());
      for (const int32_t slot : slots[stripe]) own.push_back(rows_[slot].id);
      ids[stripe] = std::move(own);
    });
    for (int64_t stripe = 0; stripe < stripes; ++stripe) {
      Append(turnover.victim_ids, ids[stripe]);
      Append(turnover.victim_slots, slots[stripe]);
    }
    const int64_t evicted = EvictRows(window, slots);
    victims -= evicted;
    spare -= evicted;
  }
}

// Up to `count` slots of the window's spare rows, those of the lowest scores.
std::vector<int32_t> Index::LeastUsed(const Window& window, int64_t count) const {
  const int64_t tick = counters_.tick;
  std::vector<Ranked> ranks;
  ranks.reserve(2 * kSamplesPerVictim * count);
  rows_.Sample(window, [&](int32_t slot) {
    const RowRecord& row = rows_[slot];
    if (row.tick == tick || pins_.Holds(slot)) return;
    const uint32_t recency = UINT32_MAX - std::min<uint64_t>(uint64_t(tick) - row.tick, UINT32_MAX);
    ranks.push_back({options_.on_full.score(recency, row.count), Mix(~row.id), slot});
  });
  std::vector<int32_t> slots(std::min<int64_t>(count, ranks.size()));
  std::nth_element(ranks.begin(), ranks.begin() + slots.size(), ranks.end());
  for (size_t i = 0; i < slots.size(); ++i) slots[i] = ranks[i].place;
  return slots;
}

}  // namespace mxrec

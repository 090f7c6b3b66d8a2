// Index::Replace: which rows a full table gives up for new ids.
#include <algorithm>

#include "core/base/threads.h"
#include "core/index/index.h"
#include "core/index/ranked.h"

namespace mxrec {
namespace {

constexpr int64_t kSamplesPerVictim = 5;
constexpr int64_t kFewestSamples = 64;
constexpr int64_t kVictimsPerPiece = 256;

// A replacement policy is a score: the lowest goes first.
uint64_t Score(OnFull policy, const RowRecord& row, int64_t tick) {
  const uint64_t recency = UINT32_MAX - std::min<uint64_t>(uint64_t(tick) - row.tick, UINT32_MAX);
  return policy == OnFull::kLru ? recency << 32 | row.count : uint64_t{row.count} << 32 | recency;
}

}  // namespace

// Frees up to `wanted` of the `unread` rows that the current lookup has not touched. Each piece of
// a sample gives its share of them.
void Index::Replace(int64_t wanted, int64_t unread) {
  for (int64_t victims = std::min(wanted, unread); victims > 0;) {
    const int64_t samples = std::max(victims * kSamplesPerVictim, kFewestSamples);
    const Window window = rows_.NextWindow(1.0 * samples / unread, counters_.row_hand);
    const int64_t pieces = victims / kVictimsPerPiece + 1;
    std::vector<std::vector<int32_t>> chosen(pieces);
    ParallelFor(pieces, 2 * samples, [&](int64_t piece) {
      chosen[piece] = LeastUsed(window.Piece(piece, pieces), (victims + piece) / pieces);
    });
    std::vector<int32_t> slots;
    for (const std::vector<int32_t>& some : chosen) Append(slots, some);
    EvictRows(slots);
    victims -= slots.size();
    unread -= slots.size();
  }
}

// Up to `count` slots of the window's unread rows, those of the lowest scores.
std::vector<int32_t> Index::LeastUsed(const Window& window, int64_t count) const {
  const int64_t tick = counters_.tick;
  std::vector<Ranked> ranks;
  ranks.reserve(2 * kSamplesPerVictim * count);
  rows_.Sample(window, [&](int32_t slot) {
    const RowRecord& row = rows_[slot];
    if (row.tick != tick) ranks.push_back({Score(options_.on_full, row, tick), Mix(~row.id), slot});
  });
  std::vector<int32_t> slots(std::min<int64_t>(count, ranks.size()));
  std::nth_element(ranks.begin(), ranks.begin() + slots.size(), ranks.end());
  for (size_t i = 0; i < slots.size(); ++i) slots[i] = ranks[i].place;
  return slots;
}

}  // namespace mxrec

#include "core/index/waiting.h"

#include "core/index/ranked.h"

namespace mxrec {
namespace {

constexpr uint32_t kFadingLookups = 64;
constexpr int64_t kSamplesPerVictim = 4;
constexpr int64_t kFewestSamples = 64;

Ranked Rank(const WaitingRecord& record, int64_t tick, int32_t place) {
  const uint32_t periods = (static_cast<uint32_t>(tick) - record.tick) / kFadingLookups;
  return {(uint64_t{record.count} << 32) / (periods + 1), Mix(record.id ^ Mix(tick)), place};
}

void ForgetWeakest(std::vector<WaitingRecord>& newcomers, int64_t tick, int64_t& hand,
                   WaitingMap& map) {
  const int64_t excess = newcomers.size() - map.room();
  const double samples = std::max(excess * kSamplesPerVictim, kFewestSamples);
  std::vector<Ranked> ranks;  // A place is a slot, or the complement of an index into newcomers.
  for (size_t i = 0; i < newcomers.size(); ++i) {
    ranks.push_back(Rank(newcomers[i], tick, ~static_cast<int32_t>(i)));
  }
  map.Sample(map.NextWindow(samples / std::max<int64_t>(map.size(), 1), hand),
             [&](int32_t slot) { ranks.push_back(Rank(map[slot], tick, slot)); });
  std::nth_element(ranks.begin(), ranks.begin() + (excess - 1), ranks.end());
  for (int64_t i = 0; i < excess; ++i) {
    if (ranks[i].place >= 0) {
      map.Erase(ranks[i].place);
    } else {
      newcomers[~ranks[i].place].count = 0;
    }
  }
}

}  // namespace

void Remember(std::vector<WaitingRecord> newcomers, int64_t tick, int64_t& hand, WaitingMap& map) {
  if (static_cast<int64_t>(newcomers.size()) > map.room()) {
    ForgetWeakest(newcomers, tick, hand, map);
  }
  for (size_t i = 0; i < newcomers.size(); ++i) {
    if (i + 16 < newcomers.size()) map.PrefetchHome(newcomers[i + 16].id);
    const WaitingRecord& newcomer = newcomers[i];
    if (newcomer.count > 0) map[map.Insert(newcomer.id)].Set(newcomer.count, newcomer.tick);
  }
}

}  // namespace mxrec

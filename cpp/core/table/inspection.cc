// What a shard tells of its ids. Nothing here changes a row or its record.
#include <algorithm>
#include <mutex>
#include <shared_mutex>

#include "core/base/error.h"
#include "core/table/shard.h"

namespace mxrec {

void Shard::FindToRead(const Batch& batch, int64_t begin, int64_t end, int32_t* slots) const {
  index_.Find(batch, begin, end, slots);
  int64_t lookups = 0, misses = 0;
  if (batch.counts.empty()) {
    int32_t padding = 0, absent = 0;  // As narrow as slots, so that the loop is vectorized.
    for (int64_t i = 0; i < end - begin; ++i) {
      padding += slots[i] == kPadding;
      absent += slots[i] == kAbsent;
    }
    lookups = end - begin - padding;
    misses = absent;
  } else {
    for (int64_t i = begin; i < end; ++i) {
      lookups += slots[i - begin] == kPadding ? 0 : batch.counts[i];
      misses += slots[i - begin] == kAbsent ? batch.counts[i] : 0;
    }
  }
  reads_->lookups.fetch_add(lookups, std::memory_order_relaxed);
  if (misses > 0) reads_->misses.fetch_add(misses, std::memory_order_relaxed);
}

void Shard::Describe(Span<const int64_t> ids, Description* out) {
  const std::shared_lock<FairLock> guard(lock_);
  CheckLoaded();
  const CandidateMap& candidates = index_.candidates();
  index_.rows().FindEach(ids, [&](int64_t i, int32_t slot) {
    out[i] = {Description::kUnknown, 0, Description::kNever};
    if (slot != kAbsent) {
      const RowRecord& row = index_.rows()[slot];
      out[i] = {Description::kPresent, row.count, IsUndated(row) ? Description::kNever : row.time};
    } else if (candidates.size() > 0) {
      slot = candidates.Find(ids[i]);
      if (slot != kAbsent) out[i] = {Description::kWaiting, candidates[slot].count, out[i].time};
    }
  });
}

std::vector<Usage> Shard::MostUsed(int64_t k) {
  Require(k >= 0, "k must be an integer from 0, got ", k);
  const auto comes_first = [](const Usage& a, const Usage& b) {
    return a.count != b.count ? a.count > b.count : a.id < b.id;
  };
  std::vector<Usage> best;  // A heap, with the least used on top.
  std::shared_lock<FairLock> guard(lock_);
  CheckLoaded();
  const IdMap<RowRecord>& rows = index_.rows();
  const size_t wanted = std::min(k, rows.size());
  if (wanted == 0) return best;
  best.reserve(wanted);
  rows.ForLiveSlots([&](const std::vector<int32_t>& slots) {
    for (const int32_t slot : slots) {
      const Usage usage = {rows[slot].id, rows[slot].count};
      if (best.size() == wanted) {
        if (!comes_first(usage, best.front())) continue;
        std::pop_heap(best.begin(), best.end(), comes_first);
        best.pop_back();
      }
      best.push_back(usage);
      std::push_heap(best.begin(), best.end(), comes_first);
    }
  });
  guard.unlock();
  std::sort(best.begin(), best.end(), comes_first);
  return best;
}

}  // namespace mxrec

// What a Shard warns of. None of these may be called with its lock held.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <shared_mutex>

#include "core/base/error.h"
#include "core/table/shard.h"

namespace mxrec {
namespace {

constexpr int64_t kLookupsWithoutUpdate = 100;
constexpr int64_t kSizesShown = 16;

// Whether one shard is well on its way to full, and further ahead of the rest than chance allows.
bool AreSkewed(Span<const int64_t> sizes, int64_t capacity) {
  if (sizes.empty()) return false;
  const double most = *std::max_element(sizes.begin(), sizes.end());
  const double mean = std::accumulate(sizes.begin(), sizes.end(), 0.0) / sizes.size;
  return 2 * most >= capacity && most - mean > std::max(mean / 4, 3.5 * std::sqrt(mean));
}

}  // namespace

void Shard::WarnAfterLookup(const Moment& moment, const Turnover& turnover) {
  if (turnover.overflowed > 0 && notices_.overflow.Allows()) {
    Warn(Text(About(options_.name), "it is full at ", options_.index.capacity, " rows, so ",
              turnover.overflowed,
              " ids of a batch overflowed: they read default_value and were not trained."
              " Raise device_vocabulary_size, evict rows or set on_full"));
  }
  WarnOfSuspectTime(turnover.suspect_time);

  if (notices_.no_update.spent()) return;
  const int64_t lookups = ++notices_.lookups;
  if (lookups == 1) notices_.first_run = moment.run;
  // However many lookups the first run makes, its update is still to come.
  if (lookups < kLookupsWithoutUpdate || (moment.run != 0 && moment.run == notices_.first_run) ||
      !notices_.no_update.Spend()) {
    return;
  }
  Warn(Text(About(options_.name), "it has had ", lookups,
            " training lookups and no update, so its rows stay as they are. TensorFlow's own "
            "optimizers cannot train it: use one of mxrec's, or look it up with training=False"));
}

void Shard::WarnAfterUpdate(int64_t nonfinite) {
  notices_.no_update.Spend();
  if (nonfinite == 0 || !notices_.nonfinite.Allows()) return;
  Warn(Text(About(options_.name), nonfinite,
            " rows got a NaN or infinite gradient, or one so large that their step overflowed, and "
            "were left as they were; stats()[\"nonfinite\"] counts them. Clip the gradients or "
            "lower the learning rate"));
}

void Shard::WarnOfNewRule(const std::string& old_rule, const std::string& new_rule) const {
  if (old_rule.empty()) return;
  Warn(Text(About(options_.name), "it holds the state of the optimizer ", old_rule,
            " and is now trained with ", new_rule, ", so the state starts anew"));
}

void Shard::WarnOfSuspectTime(std::optional<int64_t> time) {
  if (!time || !notices_.suspect_time.Spend()) return;
  Warn(Text(About(options_.name), "a lookup passed now=", *time,
            ", which is over a year ahead of the wall clock, unlike the table's other times. It "
            "counts as the greatest of those, so that it evicts nothing. Pass now in Unix seconds, "
            "not in milliseconds"));
}

void Shard::WarnIfNeverFilled(const char* use) {
  if (!notices_.never_filled.Spend() || !IsAsNew()) return;
  Warn(
      Text(About(options_.name), "it was never trained, loaded or upserted, so ", use,
           " gives default_value for every id. TensorFlow's savers do not hold its rows: save and "
           "restore them with mxrec.Saver, mxrec.EmbeddingTableSaver or mxrec.estimator. In Keras, "
           "this does no harm in a call that only builds a model before load_weights"));
}

void Shard::WarnIfLeftBehind(int64_t job_step, int64_t own_lookups) {
  if (!notices_.left_behind.Spend()) return;
  std::shared_lock<FairLock> guard(lock_);
  // Each earlier step of this process may have made a lookup, and one more may have just ended.
  const int64_t explained = std::max<int64_t>(index_.counters().tick - own_lookups, 0) + 1;
  if (provenance_.restored_tick || provenance_.upserted || job_step <= explained) return;
  guard.unlock();
  Warn(Text(About(options_.name), "the job has resumed at step ", job_step,
            ", but the table was not loaded, so its rows start again. TensorFlow's savers do not "
            "hold them: use mxrec.Saver, mxrec.CheckpointHook or mxrec.EmbeddingTableSaver. If it "
            "is new on purpose, load it with missing=\"empty\""));
}

void Shard::WarnIfSkewed(Span<const int64_t> sizes) {
  if (!AreSkewed(sizes, options_.index.capacity) || !notices_.skew.Spend()) return;
  std::string shown;
  for (int64_t rank = 0; rank < std::min(sizes.size, kSizesShown); ++rank) {
    shown += Text(rank == 0 ? "" : ", ", sizes[rank]);
  }
  const auto fullest = std::max_element(sizes.begin(), sizes.end());
  Warn(Text(About(options_.name), "its shards are uneven: they hold ", shown,
            sizes.size > kSizesShown ? ", ..." : "", " rows, so rank ", fullest - sizes.begin(),
            " with ", *fullest, " of its ", options_.index.capacity,
            " will be full while others have room. An id's owner is id mod ", sizes.size,
            ": hash the ids first, or raise device_vocabulary_size"));
}

}  // namespace mxrec

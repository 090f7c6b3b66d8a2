// PlannedCounts: what a shard has counted and admitted for batches whose steps are still to come.
//
// A job that resumes plans those batches again. So a snapshot withdraws them for as long as it
// holds the shard, and a checkpoint has only the batches that steps have read.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <vector>

#include "core/batch/groups.h"
#include "core/index/index.h"

namespace mxrec {

// Takes batches out of an index's counts, and puts them back when it is destroyed.
class Withdrawal {
 public:
  explicit Withdrawal(Index& index) : counters(index.counters()), index_(index) {}
  Withdrawal(const Withdrawal&) = delete;
  ~Withdrawal();

  Counters counters;  // The index's, less those batches.
  // The slots of the rows that only those batches have admitted, and of the admission candidates
  // that only they have counted.
  std::vector<int32_t> rows, candidates;

 private:
  friend class PlannedCounts;

  struct Taken {
    int32_t slot;
    uint32_t count;
  };

  Index& index_;
  std::vector<Taken> from_rows_, from_candidates_;
};

// All but Forget need the shard's lock, held exclusively.
class PlannedCounts {
 public:
  // For a batch that the index has just resolved. `before` is its counters until then.
  void Add(int64_t plan, const Groups& groups, const Turnover& turnover, const Index& index,
           const Counters& before);
  // The batch stays counted, as a step has read it or has passed it by.
  void Forget(int64_t plan);
  // Takes a batch that no step will get out of the counts. The rows that it admitted stay.
  void Cancel(int64_t plan, Index& index);
  // After an upsert or an uncounted lookup, which may write any row that a plan has admitted.
  void KeepRows();

  void WithdrawAll(Withdrawal& withdrawal);

 private:
  struct Admitted {
    int32_t slot;
    uint32_t generation, count;
  };

  struct Counted {
    int64_t clearings;
    std::vector<int64_t> ids;
    std::vector<uint32_t> counts;
    std::vector<Admitted> admitted;
    Counters before, after;
  };

  static void Withdraw(const Counted& batch, Withdrawal& withdrawal);

  std::mutex mutex_;
  std::map<int64_t, Counted> batches_;  // By the plan's serial number.
};

}  // namespace mxrec

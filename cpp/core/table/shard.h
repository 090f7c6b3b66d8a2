// Shard: one rank's part of a table. An index and, on the native back end, the rows.
//
// Locking. A shard has one lock. Whatever changes anything holds it exclusively from its first read
// to its last write, and whatever only reads shares it, so each call is atomic and concurrent steps
// are safe. Pool threads work under their caller's lock. No call holds two shards' locks, and
// warnings are sent only once the lock is released.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/base/lock.h"
#include "core/base/warnings.h"
#include "core/batch/expand.h"
#include "core/index/index.h"
#include "core/storage/rows.h"
#include "core/table/accumulator.h"

namespace mxrec {

struct ShardOptions {
  std::string name;
  int64_t dim = 1;
  float default_value = 0;
  IndexOptions index;
  FirstValues first_values;
  bool holds_rows = true;  // False if they live on a device.
};

// The gradient of one lookup's result, with that lookup's ticket.
struct Gradient {
  Span<const int32_t> ticket;
  Matrix values;
};

// In the order of STATS in mxrec/backends/interface.py.
using Stats = std::array<int64_t, 10>;

// What deltas count from. Only snapshots and restores use it.
struct Lineage {
  std::string base;
  int64_t marks = 0;  // Snapshots and restores so far; only the latest can become the base.
};

// How a shard came by its contents, training aside. Checkpoints do not store it.
struct Provenance {
  bool upserted = false;
  std::optional<int64_t> restored_tick;  // The tick that the latest restore brought, if it ended.
  bool interrupted = false;  // The latest restore emptied it and did not end. Clear resets this.
};

// Where upserted rows come from.
enum class Origin { kUser, kWeights };

class Shard {
 public:
  // Throws if an option is out of range or the memory is not there.
  explicit Shard(ShardOptions options);

  // Batches must have passed their Check.

  // A training lookup. `out` has bags.results() rows, and `ticket` Ticket::Ints(ids) numbers.
  void Lookup(const Batch& batch, const Bags& bags, const Moment& moment, float* out,
              int32_t* ticket);
  void Read(const Batch& batch, const Bags& bags, float* out);

  // One step of a rule. A row that it would leave not finite stays as it was, and is counted.
  void Update(const StateLayout& layout, Span<const float> hyper,
              const std::vector<Gradient>& gradients);

  // Adds one run's gradients to those of earlier runs, and allocates the input of an update. In the
  // last of every `runs` runs, for which it gives true, that is their mean. Otherwise it is empty.
  bool Accumulate(int64_t runs, const std::vector<Gradient>& gradients, int64_t least_ids,
                  const AllocateGradient& allocate);

  void Upsert(Span<const int64_t> ids, const Matrix& values, Origin origin = Origin::kUser);
  void Remove(Span<const int64_t> ids);
  void Clear();
  int64_t Evict(std::optional<int64_t> now);

  // `allocate(n)` gives room for n ids and n rows.
  void Export(const std::function<std::pair<int64_t*, float*>(int64_t)>& allocate);

  Stats GetStats();
  int64_t Step();
  int64_t Clock();
  // Whether it has had no weights, upsert, restore or training lookup.
  bool IsAsNew();
  // For a load that has nothing for it. If it has had its weights and nothing else, it stays so,
  // counts as new on purpose, and this gives true.
  bool KeepWeights();

  // No other shard of this process has had or will have this number.
  int64_t serial() const { return serial_; }
  const ShardOptions& options() const { return options_; }

  // The parts, for code that holds the lock itself. rows() throws if they live on a device.
  FairLock& lock() { return lock_; }
  Index& index() { return index_; }
  Rows& rows();
  Lineage& lineage() { return lineage_; }
  Provenance& provenance() { return provenance_; }
  void NoteUpsert(Origin origin);

  // These warn if there is cause, once or at most once a minute. Call them without the lock.
  void WarnAfterLookup(const Moment& moment, const Fresh& fresh);
  void WarnAfterUpdate(int64_t nonfinite);
  // `use` is what reads it, such as "an export".
  void WarnIfNeverFilled(const char* use);
  // For an update on `own_lookups` lookups, in a job that has taken `job_step` steps.
  void WarnIfLeftBehind(int64_t job_step, int64_t own_lookups);
  // `sizes` are those of all the table's shards.
  void WarnIfSkewed(Span<const int64_t> sizes);
  // Says nothing if there was no old rule.
  void WarnOfNewRule(const std::string& old_rule, const std::string& new_rule) const;

 private:
  struct Notices {
    RateLimit overflow, nonfinite;
    Once never_filled, left_behind, no_update, suspect_time, skew;
    std::atomic<int64_t> lookups{0}, first_run{0};  // Kept until the first update.
  };

  bool HasBeenUsed() const;
  void WarnOfSuspectTime(std::optional<int64_t> time);
  std::vector<Ticket> ReadTickets(const std::vector<Gradient>& gradients) const;
  int64_t ApplyGradient(const Ticket& ticket, const float* gradient, bool redeem,
                        const RuleKernel& rule, const float* hyper);
  int64_t ApplyGradients(const std::vector<Ticket>& tickets, const std::vector<Gradient>& gradients,
                         const RuleKernel& rule, const float* hyper);

  const ShardOptions options_;
  const int64_t serial_;
  FairLock lock_;
  Index index_;
  std::optional<Rows> rows_;
  Lineage lineage_;
  Provenance provenance_;
  bool has_had_weights_ = false;
  std::optional<Accumulator> accumulator_;
  Notices notices_;
};

// Throws unless the layout and the hyperparameters suit the rule.
void CheckRule(const RuleKernel& rule, const StateLayout& layout, Span<const float> hyper,
               int64_t dim);

// `table "name": `, with which every message about a table begins.
std::string About(const std::string& name);

}  // namespace mxrec

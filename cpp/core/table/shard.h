// Shard: one rank's share of a table, which is an index and a row store.
//
// A training step has three stages. Plan gives each id a slot, Read gathers or pools the rows, and
// Apply sums their gradients and runs the rule.
//
// Locking. A shard has one lock, which only the shard takes. Whatever changes anything holds it
// exclusively from its first read to its last write, and whatever only reads shares it, so each
// call is atomic and concurrent steps are safe. Workers run under their caller's lock. No call
// holds two shards' locks, and warnings are sent only once the lock is released. A plan that pins
// its rows lets go of the lock while it waits for the disk, and so does any that writes to it.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/base/error.h"
#include "core/base/lock.h"
#include "core/base/warnings.h"
#include "core/batch/expand.h"
#include "core/index/index.h"
#include "core/index/sampler.h"
#include "core/storage/host_rows.h"
#include "core/table/accumulator.h"
#include "core/table/options.h"
#include "core/table/plan.h"
#include "core/table/planned_counts.h"

namespace mxrec {

// The gradient of one lookup's result, with that lookup's context.
struct Gradient {
  Span<const int32_t> context;
  Matrix values;
};

// In the order of STATS in mxrec/config/table_spec.py.
using Stats = std::array<int64_t, 14>;

// What a shard knows of an id.
struct Description {
  enum Status : int64_t { kUnknown, kWaiting, kPresent };  // In the order of Python's STATUSES.
  static constexpr int64_t kNever = -1;                    // The time of an id that has none.

  Status status;
  int64_t count;
  int64_t time;
};

struct Usage {
  int64_t id;
  int64_t count;
};

// What deltas count from. Only snapshots and restores use it.
struct Lineage {
  std::string base;
  int64_t marks = 0;  // Snapshots and restores so far; only the latest can become the base.
};

// How a shard came by its contents. Checkpoints do not store it.
struct Provenance {
  bool upserted = false;
  std::optional<int64_t> restored_tick;  // The tick that the latest restore brought, if it ended.
  bool interrupted = false;   // The latest restore emptied it and did not end. Clear resets this.
  std::string unloaded = {};  // If not empty, why it must be loaded before any use.
  bool trained = false;       // Whether it has taken a step since it was restored or cleared.
  bool has_loaded_state = false;  // Whether its optimizer's state is a checkpoint's, untouched.
  std::optional<int64_t> cleared_tick = {};  // The tick at which it was last cleared.
};

// Where upserted rows come from.
enum class Origin { kUser, kWeights };

enum class Pinning { kNone, kPin };

struct Search;  // See top_k.h.

class Shard {
 public:
  class Hold;

  // With its rows on the host. Throws if an option is out of range or the memory is not there.
  explicit Shard(ShardOptions options);
  virtual ~Shard() = default;

  // Batches must have passed their Check.

  // Plan. It brings the rows to the top tier. Those that it pins stay there, and are neither
  // evicted nor replaced, until the plan lets go of them. If its lookup context has a planner's
  // serial number, snapshots leave it out until it is read or one of the next two is called.
  void Resolve(Plan& plan, const Moment& moment, Pinning pinning = Pinning::kNone);
  // For a plan that has run or was skipped, and for one that no step can get any more.
  void KeepCounts(int64_t plan) { planned_counts_.Forget(plan); }
  void CancelCounts(int64_t plan);
  // Read. `out` has bags.results() rows. An id that has lost its row since reads default_value.
  void Read(Plan& plan, const Bags& bags, float* out);

  // The same for a lookup context of unique rows (unique_rows.h), into a row for each.
  void Read(const LookupContext& unique_rows, float* out);
  void Unpin(const LookupContext& context);
  // Views a lookup context of this shard's, or throws.
  LookupContext ReadContext(Span<const int32_t> memory) const {
    return LookupContext::Read(memory, serial_, index_.reach());
  }
  // How often it has been cleared or restored. It takes no lock.
  int64_t clearings() const { return index_.pins().clearings(); }

  // A training lookup: both of those at one moment. `context` has LookupContext::Ints(ids) numbers.
  void Lookup(const Batch& batch, const Bags& bags, const Moment& moment, float* out,
              int32_t* context);
  // A read-only lookup.
  void Read(const Batch& batch, const Bags& bags, float* out);

  // Apply: one step of a rule. A row that it would leave not finite stays as it was, and is
  // counted. One more number after the rule's hyperparameters is the step's ordinal, from 1, to use
  // in place of the shard's own.
  void Update(const StateLayout& layout, Span<const float> hyper,
              const std::vector<Gradient>& gradients);

  // Apply in two halves, for a rule that has no kernel and so runs in the graph between them. The
  // lookup context is one that Accumulate gave, and each array has a row for each of its ids.
  // Gather gives the step's number. Scatter skips rows that are not finite or have changed hands
  // since.
  int64_t Gather(const StateLayout& layout, const LookupContext& context, float* values,
                 float* state);
  void Scatter(const StateLayout& layout, const LookupContext& context, const float* values,
               const float* state);
  // Drops the optimizer's state, its accumulated gradients and the count of its steps.
  void ResetState();

  // Tells it of the state that updates will bring, so that a disk's space is refused before them.
  void Expect(const StateLayout& layout);

  // Adds one run's gradients to those of earlier runs, and allocates the input of an update. In the
  // last of every `runs` runs, for which it gives true, that is their mean. Otherwise it is empty.
  // With `runs` 0 it sums just these gradients, and leaves the runs under way alone.
  //
  // A caller that counts the runs itself passes this one's number, from 0, as `run`. The shard may
  // then miss some, and it drops the sums for an update whose last run it has missed.
  bool Accumulate(int64_t runs, const std::vector<Gradient>& gradients, int64_t least_ids,
                  const AllocateGradient& allocate, int64_t run = -1);

  void Upsert(Span<const int64_t> ids, const Matrix& values, Origin origin = Origin::kUser);
  void Remove(Span<const int64_t> ids);
  void Clear();
  int64_t Evict(std::optional<int64_t> now);

  // `allocate(n)` gives room for n ids and n rows.
  void Export(const std::function<std::pair<int64_t*, float*>(int64_t)>& allocate);

  void Describe(Span<const int64_t> ids, Description* out);
  // The k rows of the greatest counts, in that order. Of equal counts, the lower id comes first.
  std::vector<Usage> MostUsed(int64_t k);

  void TopK(const Search& search);
  // Gives the sum of the rows' weights: see Sampler.
  double Sample(const Draws& draws);

  Stats GetStats();
  int64_t Step();
  int64_t Clock();
  // Whether it has had no weights, upsert, restore or training lookup.
  bool IsAsNew();
  // Whether the init op is to write its weights: it is as new, or cleared and unused since.
  bool TakesWeights();
  // For the init op that a program runs itself. It throws if the shard has been trained. If the
  // shard was cleared and has had no training lookup since, its steps count from 0, and this gives
  // true.
  bool Reinitialize();
  // For a load that has nothing for it. If it has had its weights and nothing else, it stays so,
  // counts as new on purpose, and this gives true.
  bool KeepWeights();

  // The name that deltas of it can count from, or "".
  std::string Base();
  // Whether it was restored, and has had no training lookup since.
  bool IsJustLoaded();
  // Whether a load gave up on it, and it has not been restored, cleared or trained since.
  bool IsInterrupted();
  void MarkInterrupted();

  // No other shard of this process has had or will have this number.
  int64_t serial() const { return serial_; }
  const ShardOptions& options() const { return options_; }

  // Makes every lookup, update, export and snapshot throw this message, until a restore has ended,
  // or until Clear, KeepWeights, a user's upsert or an empty message.
  void RequireLoad(std::string message);

  // Warns once if `sizes`, which are those of all the table's shards, are far from even.
  void WarnIfSkewed(Span<const int64_t> sizes);

 protected:
  Shard(ShardOptions options, const StoreKind& kind);

  // Throws if the store is of another kind.
  template <class Store>
  Store& store() const {
    Store* const found = dynamic_cast<Store*>(store_.get());
    if (found == nullptr) Fail(Code::kFailedPrecondition, Store::kElsewhere);
    return *found;
  }

  // These need the lock.
  void CheckLoaded() const;
  void ResolveLocked(Plan& plan, const Moment& moment);
  // For a shard that keeps rows in a further place.
  virtual void NoteResolved(const Plan&) {}
  virtual void AddToStats(int64_t&, TierHits&) const {}
  void FetchLocked(const Plan& plan);
  // If `start` throws, the fresh ids lose their slots again, which hold other ids' rows.
  void StartOrUndo(const Turnover& fresh, const std::function<void()>& start);
  // Gives the rule whose state has had to make way, or "". Throws if that state was just loaded.
  std::string UseLayout(const StateLayout& layout);
  void CountSteps(int64_t steps, int64_t nonfinite);
  void NoteUpsert(Origin origin, int64_t rows);
  // Makes the next save a whole one.
  void ForgetBase() { lineage_ = {"", lineage_.marks + 1}; }
  // The slot of each unique row of a lookup context, or kAbsent or kPadding.
  Buffer<int32_t> SlotsOf(const LookupContext& unique_rows) const;
  // The same for each position of a batch, as a read-only lookup finds it.
  Buffer<int32_t> SlotsOf(const Batch& batch) const;

  // These must be called without it.
  void WarnAfterLookup(const Turnover& turnover);
  void WarnAfterUpdate(int64_t nonfinite);
  // Says nothing if there was no old rule.
  void WarnOfNewRule(const std::string& old_rule, const std::string& new_rule) const;

  const ShardOptions options_;
  FairLock lock_;
  Index index_;

 private:
  friend class Plan;

  struct Warnings {
    RateLimit overflow, nonfinite;
    Once suspect_time, skew;
  };

  // Readers share the lock, so these are atomic. They have a cache line to themselves, as every
  // reader's task writes to it.
  struct alignas(kCacheLine) ReadCounts {
    std::atomic<int64_t> lookups{0}, misses{0};
  };

  // Index::Find for a read-only lookup, which it counts. Call it once for each position.
  void FindToRead(const Batch& batch, int64_t begin, int64_t end, int32_t* slots) const;
  void Advance(Plan& plan, Plan::Stage from, Plan::Stage to) const;
  void ReadLocked(Plan& plan, const Bags& bags, float* out);
  Accumulator& accumulator();
  std::string BaseLocked();
  bool HasBeenUsed() const;
  void WarnOfSuspectTime(std::optional<int64_t> time);
  std::vector<LookupContext> ReadContexts(const std::vector<Gradient>& gradients) const;
  int64_t ApplyGradient(const LookupContext& context, const float* gradient, const RuleStep& step);
  int64_t ApplyGradients(const std::vector<LookupContext>& contexts,
                         const std::vector<Gradient>& gradients, const RuleStep& step);

  const int64_t serial_;
  const std::unique_ptr<RowStore> store_;
  PlannedCounts planned_counts_;
  Sampler sampler_;
  Lineage lineage_;
  Provenance provenance_;
  bool has_had_weights_ = false;
  std::optional<Accumulator> accumulator_;
  std::optional<Accumulator> summer_;  // For sums within one call.
  Warnings warnings_;
  const std::unique_ptr<ReadCounts> reads_ = std::make_unique<ReadCounts>();
};

// Keeps a shard to one user across many calls, as a snapshot or a restore must. Nothing else
// reaches a shard's insides. Any thread may release it.
class Shard::Hold {
 public:
  explicit Hold(std::shared_ptr<Shard> shard) : shard_(std::move(shard)), guard_(shard_->lock_) {}

  const std::shared_ptr<Shard>& shard() const { return shard_; }
  bool active() const { return guard_.owns_lock(); }
  void Release();

  // These throw once it is released.
  Index& index() const { return held().index_; }
  RowStore& store() const { return *held().store_; }
  template <class Store>
  Store& store() const {
    return held().store<Store>();
  }
  Accumulator& accumulator() const { return held().accumulator(); }
  PlannedCounts& planned_counts() const { return held().planned_counts_; }
  Lineage& lineage() const { return held().lineage_; }
  Provenance& provenance() const { return held().provenance_; }
  std::string base() const { return held().BaseLocked(); }
  void CheckLoaded() const { held().CheckLoaded(); }

 private:
  Shard& held() const;

  std::shared_ptr<Shard> shard_;
  std::unique_lock<FairLock> guard_;
};

// Throws unless the layout and the hyperparameters suit the rule's kernel, if it has one.
void CheckLayout(const StateLayout& layout, int64_t dim);
void CheckRule(const StateLayout& layout, Span<const float> hyper, int64_t dim);

// `table "name": `, with which every message about a table begins.
std::string About(const std::string& name);

}  // namespace mxrec

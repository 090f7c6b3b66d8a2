// CachedShard: a shard on the host whose most used rows are on a device, which does the arithmetic.
//
// It plans as a shard on the host does, so new rows begin there, and rows on the disk come as far
// as the host's memory. A lookup moves nothing: it reads each row where it is. An update moves
// rows.
//
//                   above: the cache's rows       below: the host's rows
//   PlanUpdate      gives their cache slots       gives their numbers, and free cache slots
//   the graph       gathers, steps and scatters   steps, and scatters into those cache slots
//   ConfirmUpdate                                 enters them in the cache
//
// The graph also hands ConfirmUpdate what goes down: the rows that are leaving their cache slots,
// so that the next update finds some free, and any of the host's for which there was none. Until
// then every row is still where it was, so a run that fails halfway loses no row.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "core/storage/device_cache.h"
#include "core/storage/device_rows.h"
#include "core/table/shard.h"

namespace mxrec {

// Each list is padded with the spare row, or with 0 where it points into another.
struct CachedUpdate {
  std::vector<int32_t> above, above_state;  // Cache slots. The neutral row has a new row's state.
  std::vector<int32_t> arriving;   // For each of the host's rows, a cache slot or the spare row.
  std::vector<int32_t> leaving;    // Cache slots.
  std::vector<int32_t> returning;  // Places among the host's rows.
  int64_t step;                    // From 1.
  std::shared_ptr<CachePin> pin;
};

class CachedShard : public Shard {
 public:
  explicit CachedShard(ShardOptions options);

  // The device's matrices have two rows after the cache slots: see device_rows.h.
  int32_t neutral_row() const { return static_cast<int32_t>(cache_.count()); }
  int32_t spare_row() const { return neutral_row() + 1; }

  // In what these locate, the extras are the host's rows. The pin must last until they are read.
  std::shared_ptr<CachePin> PlanLookup(const Batch& batch, const Moment& moment, int32_t* context,
                                       const AllocateLocated& allocate);
  std::shared_ptr<CachePin> PlanRead(const Batch& batch, const AllocateLocated& allocate);
  std::shared_ptr<CachePin> PlanUniqueRows(const LookupContext& unique_rows,
                                           const AllocateLocated& allocate);
  std::shared_ptr<CachePin> PlanExport(const std::function<int64_t*(int64_t)>& allocate_ids,
                                       const AllocateLocated& allocate);
  // Searches the host's rows, and locates the others, which are all on the device.
  std::shared_ptr<CachePin> PlanTopK(const Search& search,
                                     const std::function<int64_t*(int64_t)>& allocate_ids,
                                     const AllocateLocated& allocate);
  // Writes the host's rows, and gives each id's cache slot, or the spare row, for the graph to
  // write.
  std::shared_ptr<CachePin> PlanUpsert(Span<const int64_t> ids, const Matrix& values,
                                       int32_t* targets);
  // Throws if a pin has ended too soon.
  void CheckPin(int64_t number) { cache_.Find(number); }

  // `inverse` gets the row that each position of each lookup context is summed into: first those
  // above, then those below, and then one for the rest. Each list has at least `least_rows`, and
  // `allocate(n)` gives room for the values and the state of n of the host's rows.
  CachedUpdate PlanUpdate(const StateLayout& layout, Span<const float> hyper,
                          const std::vector<LookupContext>& contexts, int64_t least_rows,
                          int32_t* inverse,
                          const std::function<std::pair<float*, float*>(int64_t)>& allocate);
  // `finite` is for the rows above and then below, and the matrices have the leaving rows and then
  // the returning ones. A run that only accumulated is not `due`, and counts as no step.
  void ConfirmUpdate(int64_t pin, bool due, Span<const int32_t> finite, Span<const float> values,
                     Span<const float> state);

  // For one who holds the shard: the cache slots of these slots' values and state, or kAbsent.
  void CacheSlotsOf(Span<const int32_t> slots, int32_t* cache_slots,
                    int32_t* state_cache_slots) const;

 private:
  struct Pending;

  void NoteResolved(const Plan& plan) override;
  void AddToStats(int64_t& bytes, TierHits& hits) const override;
  std::shared_ptr<CachePin> Locate(Span<const int32_t> slots, const AllocateLocated& allocate);
  void TakeDown(const Pending& pending, const int32_t* finite, const float* values,
                const float* state);

  HostRows& rows_;
  DeviceCache cache_;
  int64_t host_hits_ = 0;
};

}  // namespace mxrec

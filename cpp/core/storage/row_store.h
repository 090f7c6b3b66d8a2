// RowStore: where a shard's weights and optimizer state are, by slot, and how both begin.
//
// This is all that planning needs of a store. Reading and applying are each store's own, since the
// host does those in kernels and a device in the graph. The shard's lock guards it.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "core/index/index.h"
#include "core/kernels/kernels.h"

namespace mxrec {

struct FirstValues {
  RandomRows random;
  // For Distribution::kBlock: rows that new ids take in turn. Number `shard` of `shards` takes
  // every shards-th one, so that shards with the same block do not hand out the same rows.
  std::vector<float> block;
  int64_t shard = 0;
  int64_t shards = 1;
  bool by_id = false;  // Whether an id that is the number of one of the block's rows takes that.

  // The first row of the id that a shard admits as its `ordinal`-th.
  void Write(int64_t id, int64_t ordinal, int64_t dim, float* out) const;
};

// Which rule's state the rows carry, and what a new row's is. Empty until the first update.
struct StateLayout {
  std::string rule;
  std::vector<float> first;

  int64_t width() const { return first.size(); }
  bool Matches(const StateLayout& other) const {
    return rule == other.rule && width() == other.width();
  }
};

struct RowOptions {
  int64_t capacity;
  int64_t dim;
  float default_value;
  const FirstValues& first_values;  // They must outlive the store.
};

class RowStore {
 public:
  virtual ~RowStore() = default;

  virtual int64_t bytes() const = 0;

  // Gives the fresh slots their first values and state, in place of the victims' rows.
  virtual void Start(const Turnover& turnover) = 0;

  const StateLayout& layout() const { return layout_; }

  // Keeps the state if the layout matches. Otherwise the slots below `slot_end` start anew or, if
  // there is no memory for that, nothing changes.
  void UseLayout(const StateLayout& layout, int64_t slot_end);

 protected:
  virtual void RestartState(const StateLayout& layout, int64_t slot_end) = 0;

 private:
  StateLayout layout_;
};

// How to make a store, and how much of the host's memory that takes before any optimizer's state.
struct StoreKind {
  std::unique_ptr<RowStore> (*make)(const RowOptions& options);
  int64_t (*host_bytes)(int64_t capacity, int64_t dim);
};

template <class Store>
StoreKind KindOf() {
  return {[](const RowOptions& options) -> std::unique_ptr<RowStore> {
            return std::make_unique<Store>(options);
          },
          Store::HostBytes};
}

}  // namespace mxrec

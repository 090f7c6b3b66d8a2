// Rows: the weights and optimizer state of a shard, by slot, and how both begin.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "core/base/memory.h"
#include "core/index/index.h"
#include "core/kernels/kernels.h"
#include "core/storage/aside.h"

namespace mxrec {

struct FirstValues {
  RandomRows random;
  // For Distribution::kBlock: rows that new ids take in turn. Shard `part` of `parts` takes every
  // parts-th one, so that shards with the same block do not hand out the same rows.
  std::vector<float> block;
  int64_t part = 0;
  int64_t parts = 1;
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

class Rows {
 public:
  Rows(int64_t capacity, int64_t dim, float default_value);

  RowSource source() const { return {values_.data(), fills_.data(), dim_}; }
  float* values(int64_t slot) const { return &values_[slot * dim_]; }
  float* state(int64_t slot) const { return &state_[slot * layout_.width()]; }
  const StateLayout& layout() const { return layout_; }
  int64_t bytes() const { return values_.bytes() + state_.bytes(); }

  // Keeps the state if the layout matches. Otherwise the slots below `slot_end` start anew or, if
  // there is no memory for that, nothing changes.
  void UseLayout(const StateLayout& layout, int64_t slot_end);

  // Keeps these slots' rows as they are now, for as long as the result lives.
  std::shared_ptr<Aside> SetAside(std::vector<int32_t> slots);

  // Whoever writes through values() or state() calls this first.
  void BeforeWriting(Span<const int32_t> slots) const {
    if (const std::shared_ptr<Aside> aside = aside_.lock()) aside->Preserve(slots);
  }

  void ResetState(int64_t slot);

  // Gives fresh slots their first values and state.
  void Start(const Fresh& fresh, const FirstValues& first_values);

 private:
  void BeforeWritingAll();

  int64_t capacity_;
  int64_t dim_;
  std::vector<float> fills_;
  Array<float> values_;
  Array<float> state_;
  StateLayout layout_;
  std::weak_ptr<Aside> aside_;
};

}  // namespace mxrec

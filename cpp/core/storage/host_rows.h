// HostRows: a row store in this process's memory, which the kernels read and update in place.
//
// Its callers speak of slots and of float32 numbers, whatever the rows are kept as, and wherever.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "core/base/memory.h"
#include "core/batch/expand.h"
#include "core/storage/cow_snapshot.h"
#include "core/storage/row_format.h"
#include "core/storage/row_store.h"

namespace mxrec {

struct RuleStep {
  const RuleKernel& rule;
  const float* hyper;
  int64_t number;  // From 1.
};

class HostRows : public RowStore {
 public:
  static constexpr const char* kElsewhere = "its rows are on the device, out of this op's reach";

  explicit HostRows(const RowOptions& options);

  int64_t bytes() const override { return values_.bytes() + state_.bytes(); }
  void Grow(int64_t slots) override;
  void Start(const Turnover& turnover) override;

  const RowFormat& format() const { return format_; }

  virtual bool IsInMemory(int32_t) const { return true; }

  // All rows by slot, if they are in memory as float32, and otherwise null.
  const float* matrix() const {
    const bool is_plain = !is_bfloat16() && options_.storage.disk_capacity == 0;
    return is_plain ? reinterpret_cast<const float*>(values_.data()) : nullptr;
  }

  // `locate` gives slots.
  virtual void Read(const Bags& bags, const Locate& locate, float* out) const;
  // Skips kAbsent, and gives how many rows it left as they were. Threads may update different slots
  // at once.
  virtual int64_t Update(Span<const int32_t> slots, const float* gradients, const RuleStep& step);

  // Both skip negative slots, and `state` may be null. Put then keeps the state, and of repeated
  // slots the last wins.
  virtual void Get(Span<const int32_t> slots, float* values, float* state) const;
  virtual void Put(Span<const int32_t> slots, const float* values, const float* state);
  // Gives slots a new row's state. Their values are for a Put to give.
  virtual void Blank(Span<const int32_t> slots);

  // Keeps these slots' rows as they are now, for as long as the result lives.
  virtual std::shared_ptr<CowSnapshot> TakeCowSnapshot(std::vector<int32_t> slots);

 protected:
  // These take cache slots, which here are the slots themselves.
  RowSource source() const { return {values_.data(), fills_.data(), options_.dim, is_bfloat16()}; }
  char* values(int64_t cache_slot) const { return &values_[cache_slot * format_.values.bytes()]; }
  char* state(int64_t cache_slot) const { return &state_[cache_slot * format_.state.bytes()]; }
  void StartAt(Span<const int32_t> cache_slots, const Turnover& turnover);

  // Updates the rows `at` of two arrays, which are those of `slots`.
  int64_t UpdateAt(Span<const int32_t> slots, const int32_t* at, char* values, char* state,
                   const float* gradients, const RuleStep& step) const;

  RowFormat FormatFor(const StateLayout& layout) const;
  void RestartState(const StateLayout& layout, int64_t slot_end) override;
  void WriteFirstState(char* to) const;

  const RowOptions options_;
  std::vector<float> fills_;

 private:
  bool is_bfloat16() const { return options_.storage.bfloat16; }
  int64_t CacheSlotsFor(int64_t slots) const;
  void BeforeWriting(Span<const int32_t> slots) const;
  void BeforeWritingAll();

  RowFormat format_;
  int64_t cache_slots_;
  Array<char> values_;
  Array<char> state_;
  std::weak_ptr<CowSnapshot> cow_;
};

}  // namespace mxrec

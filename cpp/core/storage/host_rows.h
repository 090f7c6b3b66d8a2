// HostRows: a row store in this process's memory, which the kernels read and update in place.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "core/base/memory.h"
#include "core/storage/aside.h"
#include "core/storage/row_store.h"

namespace mxrec {

class HostRows final : public RowStore {
 public:
  static constexpr const char* kElsewhere = "its rows are on the device, out of this op's reach";

  explicit HostRows(const RowOptions& options);
  static int64_t HostBytes(int64_t capacity, int64_t dim) { return capacity * dim * sizeof(float); }

  int64_t bytes() const override { return values_.bytes() + state_.bytes(); }
  void Start(const Turnover& turnover) override;

  RowSource source() const { return {values_.data(), fills_.data(), options_.dim}; }
  float* values(int64_t slot) const { return &values_[slot * options_.dim]; }
  float* state(int64_t slot) const { return &state_[slot * layout().width()]; }

  // Keeps these slots' rows as they are now, for as long as the result lives.
  std::shared_ptr<Aside> SetAside(std::vector<int32_t> slots);

  // Whoever writes through values() or state() calls this first.
  void BeforeWriting(Span<const int32_t> slots) const {
    if (const std::shared_ptr<Aside> aside = aside_.lock()) aside->Preserve(slots);
  }

  void ResetState(int64_t slot);

 private:
  void RestartState(const StateLayout& layout, int64_t slot_end) override;
  void BeforeWritingAll();

  const RowOptions options_;
  std::vector<float> fills_;
  Array<float> values_;
  Array<float> state_;
  std::weak_ptr<Aside> aside_;
};

}  // namespace mxrec

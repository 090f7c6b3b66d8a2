#include "core/storage/rows.h"

#include <algorithm>

#include "core/base/cpu.h"
#include "core/base/threads.h"

namespace mxrec {

void FirstValues::Write(int64_t id, int64_t ordinal, int64_t dim, float* out) const {
  if (random.distribution != Distribution::kBlock) {
    return ActiveKernels().random_row(random, id, dim, out);
  }
  const uint64_t rows = block.size() / dim;
  const uint64_t row =
      by_id && uint64_t(id) < rows ? id : (uint64_t(ordinal) * parts + part) % rows;
  std::copy_n(&block[row * dim], dim, out);
}

Rows::Rows(int64_t capacity, int64_t dim, float default_value)
    : capacity_(capacity), dim_(dim), fills_(2 * dim), values_(capacity * dim) {
  std::fill_n(&fills_[dim], dim, default_value);
}

void Rows::UseLayout(const StateLayout& layout, int64_t slot_end) {
  const bool kept = layout_.Matches(layout);
  if (!kept) BeforeWritingAll();
  if (layout.width() != layout_.width()) {
    RequireMemory(capacity_ * layout.width() * sizeof(float), "its optimizer's state");
    state_ = Array<float>(capacity_ * layout.width());
  }
  layout_ = layout;
  if (kept) return;
  ParallelRanges(slot_end, 4096, slot_end, [&](int64_t slot, int64_t end) {
    for (; slot < end; ++slot) ResetState(slot);
  });
}

std::shared_ptr<Aside> Rows::SetAside(std::vector<int32_t> slots) {
  BeforeWritingAll();  // Only one is told of writes.
  const auto aside =
      std::make_shared<Aside>(std::move(slots), values(0), dim_, state(0), layout_.width());
  aside_ = aside;
  return aside;
}

void Rows::BeforeWritingAll() {
  if (const std::shared_ptr<Aside> aside = aside_.lock()) aside->PreserveAll();
  aside_.reset();
}

void Rows::ResetState(int64_t slot) {
  std::copy(layout_.first.begin(), layout_.first.end(), state(slot));
}

void Rows::Start(const Fresh& fresh, const FirstValues& first_values) {
  const int64_t size = fresh.ids.size();
  // Starting a row is the work of several lookups.
  ParallelRanges(size, 256, 8 * size, [&](int64_t i, int64_t end) {
    BeforeWriting({&fresh.slots[i], end - i});
    for (; i < end; ++i) {
      if (i + 8 < end) {
        Prefetch(values(fresh.slots[i + 8]));
        Prefetch(state(fresh.slots[i + 8]));
      }
      first_values.Write(fresh.ids[i], fresh.first_ordinal + i, dim_, values(fresh.slots[i]));
      ResetState(fresh.slots[i]);
    }
  });
}

}  // namespace mxrec

#include "core/storage/host_rows.h"

#include <algorithm>

#include "core/base/cpu.h"
#include "core/base/threads.h"

namespace mxrec {

HostRows::HostRows(const RowOptions& options)
    : options_(options), fills_(2 * options.dim), values_(options.capacity * options.dim) {
  std::fill_n(&fills_[options.dim], options.dim, options.default_value);
}

void HostRows::RestartState(const StateLayout& next, int64_t slot_end) {
  BeforeWritingAll();
  const int64_t width = next.width();
  if (width != layout().width()) {
    RequireMemory(options_.capacity * width * sizeof(float), "its optimizer's state");
    state_ = Array<float>(options_.capacity * width);
  }
  ParallelRanges(slot_end, 4096, slot_end, [&](int64_t slot, int64_t end) {
    for (; slot < end; ++slot) std::copy_n(next.first.data(), width, &state_[slot * width]);
  });
}

std::shared_ptr<Aside> HostRows::SetAside(std::vector<int32_t> slots) {
  BeforeWritingAll();  // Only one is told of writes.
  const auto aside = std::make_shared<Aside>(std::move(slots), values(0), options_.dim, state(0),
                                             layout().width());
  aside_ = aside;
  return aside;
}

void HostRows::BeforeWritingAll() {
  if (const std::shared_ptr<Aside> aside = aside_.lock()) aside->PreserveAll();
  aside_.reset();
}

void HostRows::ResetState(int64_t slot) {
  std::copy(layout().first.begin(), layout().first.end(), state(slot));
}

void HostRows::Start(const Turnover& fresh) {
  const int64_t size = fresh.ids.size();
  // Starting a row is the work of several lookups.
  ParallelRanges(size, 128, 8 * size, [&](int64_t i, int64_t end) {
    BeforeWriting({&fresh.slots[i], end - i});
    for (; i < end; ++i) {
      if (i + 8 < end) {
        Prefetch(values(fresh.slots[i + 8]));
        Prefetch(state(fresh.slots[i + 8]));
      }
      options_.first_values.Write(fresh.ids[i], fresh.first_ordinal + i, options_.dim,
                                  values(fresh.slots[i]));
      ResetState(fresh.slots[i]);
    }
  });
}

}  // namespace mxrec

#include "core/storage/frames.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/base/cpu.h"
#include "core/base/error.h"
#include "core/base/threads.h"

namespace mxrec {
namespace {

constexpr int64_t kAhead = 32;

}  // namespace

void Victims::Consider(int32_t frame, int32_t slot) {
  const RowRecord& row = index_.rows()[slot];
  // The count fades with the lookups since the last, so that what was once common can leave.
  const float heat = (row.count + 1.0f) / (index_.counters().tick - row.tick + 1);
  ranks_.emplace_back(index_.rows().live().Has(slot) ? heat : -1, frame);
}

std::vector<int32_t> Victims::Take(int64_t wanted) {
  std::vector<int32_t> chosen(std::min(wanted, size()));
  std::nth_element(ranks_.begin(), ranks_.begin() + chosen.size(), ranks_.end());
  for (size_t i = 0; i < chosen.size(); ++i) chosen[i] = ranks_[i].second;
  return chosen;
}

Frames::Frames(const Index& index, int64_t count)
    : index_(index),
      count_(count),
      frames_(index.reach()),
      slots_(std::min(count, index.reach())) {}

void Frames::Grow(int64_t slots) {
  frames_.Grow(slots);
  slots_.Grow(std::min(count_, slots));
}

void Frames::Reset() {
  if (!std::exchange(moved_, false)) return;
  std::memset(frames_.data(), 0, frames_.bytes());
  std::memset(slots_.data(), 0, slots_.bytes());
}

std::vector<int32_t> Frames::Translate(Span<int32_t> slots) const {
  std::vector<int32_t> missing;
  if (AreSlots()) return missing;
  for (int64_t i = 0; i < slots.size; ++i) {
    if (i + kAhead < slots.size) Prefetch(&frames_[std::max(slots[i + kAhead], 0)]);
    if (slots[i] < 0) continue;
    if (const int32_t frame = Of(slots[i]); frame != kAbsent) {
      slots[i] = frame;
    } else {
      missing.push_back(i);
    }
  }
  return missing;
}

std::vector<int32_t> Frames::Missing(const Ticket& ticket) const {
  if (AreSlots()) return {};
  Stripes<int32_t> found(ticket.grouping.parts);
  ParallelFor(ticket.grouping.parts, ticket.header->ids, [&](int64_t part) {
    const Buffer<int32_t> slots(ticket.grouping.sizes[part]);
    index_.Redeem(ticket, part, slots.data());
    found[part] = Translate({slots.data(), ticket.grouping.sizes[part]});
    for (int32_t& place : found[part]) place = slots[place];
  });
  std::vector<int32_t> missing;
  for (const std::vector<int32_t>& some : found) Append(missing, some);
  return missing;
}

std::vector<int32_t> Frames::Choose(int64_t wanted, Latest latest) {
  const int64_t tick = index_.counters().tick;
  Victims victims(index_);
  for (int64_t seen = 0; seen < count_ && !victims.Suffice(wanted); ++seen) {
    const int32_t frame = std::exchange(hand_, hand_ + 1 == count_ ? 0 : hand_ + 1);
    if (frame + kAhead < count_) Prefetch(&index_.rows()[SlotOf(frame + kAhead)]);
    const int32_t slot = SlotOf(frame);
    const bool spared = latest == Latest::kSpared && index_.rows()[slot].tick == tick &&
                        index_.rows().live().Has(slot);
    if (!spared && !index_.IsPinned(slot)) victims.Consider(frame, slot);
  }
  if (victims.size() < wanted) {
    Fail(Code::kInternal, wanted, " rows must come up, and only ", victims.size(), " can go down");
  }
  return victims.Take(wanted);
}

void Frames::Give(int32_t frame, int32_t slot) {
  frames_[SlotOf(frame)] = INT32_MAX ^ SlotOf(frame);
  frames_[slot] = slots_[frame] = frame ^ slot;
  moved_ = true;
}

}  // namespace mxrec

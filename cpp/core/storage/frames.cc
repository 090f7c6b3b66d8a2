#include "core/storage/frames.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/base/cpu.h"
#include "core/base/error.h"
#include "core/base/threads.h"

namespace mxrec {
namespace {

constexpr int64_t kSamplesPerVictim = 4;
constexpr int64_t kFewestSamples = 64;
constexpr int64_t kAhead = 32;

}  // namespace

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
  const size_t samples = std::max(wanted * kSamplesPerVictim, kFewestSamples);
  std::vector<std::pair<float, int32_t>> ranks;
  ranks.reserve(samples);
  for (int64_t seen = 0; seen < count_ && ranks.size() < samples; ++seen) {
    const int32_t frame = std::exchange(hand_, hand_ + 1 == count_ ? 0 : hand_ + 1);
    if (frame + kAhead < count_) Prefetch(&index_.rows()[SlotOf(frame + kAhead)]);
    const int32_t slot = SlotOf(frame);
    const RowRecord& row = index_.rows()[slot];
    if (!index_.rows().live().Has(slot)) {
      ranks.emplace_back(-1, frame);
    } else if (!index_.IsPinned(slot) && (row.tick != tick || latest == Latest::kFair)) {
      // The count fades with the lookups since the last, so that what was once common can leave.
      ranks.emplace_back((row.count + 1.0f) / (tick - row.tick + 1), frame);
    }
  }
  if (static_cast<int64_t>(ranks.size()) < wanted) {
    Fail(Code::kInternal, wanted, " rows must come up, and only ", ranks.size(), " can go down");
  }
  std::nth_element(ranks.begin(), ranks.begin() + wanted, ranks.end());
  std::vector<int32_t> chosen(wanted);
  for (int64_t i = 0; i < wanted; ++i) chosen[i] = ranks[i].second;
  return chosen;
}

void Frames::Give(int32_t frame, int32_t slot) {
  frames_[SlotOf(frame)] = INT32_MAX ^ SlotOf(frame);
  frames_[slot] = slots_[frame] = frame ^ slot;
  moved_ = true;
}

}  // namespace mxrec

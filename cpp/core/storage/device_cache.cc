#include "core/storage/device_cache.h"

#include <algorithm>
#include <utility>

#include "core/base/cpu.h"
#include "core/base/error.h"
#include "core/base/threads.h"
#include "core/storage/frames.h"

namespace mxrec {
namespace {

constexpr int64_t kAhead = 32;

void Mark(const std::vector<int32_t>& frames, std::vector<bool>& marks) {
  for (const int32_t frame : frames) {
    if (frame >= 0) marks[frame] = true;
  }
}

}  // namespace

DeviceCache::DeviceCache(const Index& index, int64_t count)
    : index_(index), count_(count), reach_(index.reach()), entries_(reach_), slots_(count) {}

std::vector<int32_t> DeviceCache::Of(Span<const int32_t> slots) const {
  std::vector<int32_t> frames(slots.size);
  ParallelRanges(slots.size, 4096, slots.size, [&](int64_t i, int64_t end) {
    for (; i < end; ++i) {
      if (const int32_t far = i + kAhead < end ? slots[i + kAhead] : -1; far >= 0 && far < reach_) {
        Prefetch(&entries_[far]);
        Prefetch(&index_.rows()[far]);
      }
      frames[i] = Of(slots[i]);
    }
  });
  return frames;
}

std::vector<int32_t> DeviceCache::MakeRoom(int64_t wanted, Loan& loan) {
  if (wanted == 0) return {};
  entries_.Grow(index_.reach());
  reach_ = index_.reach();
  std::vector<bool> barred(count_);
  Mark(loan.frames, barred);
  for (const std::shared_ptr<Loan>& other : Loans()) {
    Mark(other->frames, barred);
    Mark(other->leaving, barred);
  }

  std::vector<int32_t> free;
  for (const int32_t frame : free_) {
    if (barred[frame] || SlotOf(frame) != kAbsent) continue;
    barred[frame] = true;
    free.push_back(frame);
  }
  const auto lacking = [&] { return std::min<int64_t>(2 * wanted - free.size(), wanted); };
  const bool all_fit = index_.rows().size() <= count_;
  Victims victims(index_);
  for (int64_t seen = 0; seen < count_ && lacking() > 0 && !victims.Suffice(lacking()); ++seen) {
    const int32_t frame = std::exchange(hand_, hand_ + 1 == count_ ? 0 : hand_ + 1);
    if (frame + kAhead < count_) {
      Prefetch(&entries_[slots_[frame + kAhead]]);
      Prefetch(&index_.rows()[slots_[frame + kAhead]]);
    }
    if (barred[frame]) continue;
    if (const int32_t slot = SlotOf(frame); slot == kAbsent) {
      free.push_back(frame);
    } else if (!all_fit && !index_.IsPinned(slot)) {
      victims.Consider(frame, slot);
    }
  }
  loan.leaving = victims.Take(std::max<int64_t>(lacking(), 0));

  const auto end = free.begin() + std::min<int64_t>(wanted, free.size());
  free_.assign(end, free.end());
  free.erase(end, free.end());
  Append(loan.frames, free);
  return free;
}

void DeviceCache::Enter(int32_t slot, int32_t frame, bool has_state) {
  entries_[slot] = {frame + 1, index_.rows()[slot].generation, has_state};
  slots_[frame] = slot;
}

void DeviceCache::Leave(int32_t frame) {
  entries_[slots_[frame]] = {};
  free_.push_back(frame);
}

void DeviceCache::ForgetState() {
  for (int64_t slot = 0; slot < reach_; ++slot) entries_[slot].has_state = false;
}

std::vector<std::shared_ptr<Loan>> DeviceCache::Loans() {
  std::vector<std::shared_ptr<Loan>> live;
  const std::lock_guard<std::mutex> guard(lending_);
  for (auto each = loans_.begin(); each != loans_.end();) {
    if (std::shared_ptr<Loan> loan = each->second.lock()) {
      live.push_back(std::move(loan));
      ++each;
    } else {
      each = loans_.erase(each);
    }
  }
  return live;
}

void DeviceCache::Lend(const std::shared_ptr<Loan>& loan, Use use) {
  std::vector<bool> written;
  for (const std::shared_ptr<Loan>& other : Loans()) {
    if (use == Use::kRead || other->leaving.empty()) continue;
    if (written.empty()) {
      written.resize(count_);
      Mark(loan->frames, written);
    }
    for (int32_t& frame : other->leaving) {
      if (frame >= 0 && written[frame]) frame = kAbsent;
    }
  }
  const std::lock_guard<std::mutex> guard(lending_);
  loans_[loan->number = ++loan_count_] = loan;
}

std::shared_ptr<Loan> DeviceCache::Find(int64_t number) {
  for (const std::shared_ptr<Loan>& loan : Loans()) {
    if (loan->number == number) return loan;
  }
  Fail(Code::kFailedPrecondition, "its rows on the device were lent to another run or process");
}

}  // namespace mxrec

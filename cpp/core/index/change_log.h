// What a delta checkpoint needs to know of an IdMap: which records changed, and which ids left.
//
// A save has two moments: the snapshot, and the commit once its files are safe. Training goes on
// between them and the commit may never come, so a snapshot forgets nothing; it only marks what a
// commit will forget.
#pragma once

#include <cstdint>
#include <vector>

#include "core/base/cpu.h"
#include "core/base/memory.h"

namespace mxrec {

// One bit per slot.
class Bitmap {
 public:
  explicit Bitmap(int64_t bits) : words_(Words(bits)) {}
  static int64_t Words(int64_t bits) { return (bits + 63) / 64; }

  void Grow(int64_t bits) { words_.Grow(Words(bits)); }
  int64_t bytes() const { return words_.bytes(); }
  uint64_t& word(int64_t index) const { return words_[index]; }
  bool Has(int64_t bit) const { return words_[bit / 64] & Mask(bit); }

  // Threads may set and reset different bits at once.
  void Set(int64_t bit) { __atomic_fetch_or(&words_[bit / 64], Mask(bit), __ATOMIC_RELAXED); }

  // Returns what the bit was.
  bool Reset(int64_t bit) {
    if (!(__atomic_load_n(&words_[bit / 64], __ATOMIC_RELAXED) & Mask(bit))) return false;
    __atomic_fetch_and(&words_[bit / 64], ~Mask(bit), __ATOMIC_RELAXED);
    return true;
  }

  // Appends up to `most` set bits of [from, end) to `bits`, and returns where to go on.
  int64_t Collect(int64_t from, int64_t end, size_t most, std::vector<int32_t>& bits) const {
    while (from < end && bits.size() < most) {
      const uint64_t rest = words_[from / 64] >> (from % 64);
      if (rest == 0) {
        from += 64 - from % 64;
      } else {
        from += __builtin_ctzll(rest);
        bits.push_back(static_cast<int32_t>(from++));
      }
    }
    return from;
  }

 private:
  static uint64_t Mask(int64_t bit) { return uint64_t{1} << (bit % 64); }

  Array<uint64_t> words_;
};

class ChangeLog {
 public:
  ChangeLog(int64_t capacity, int64_t slots)
      : capacity_(capacity), stored_(slots), pending_(slots) {}

  void Grow(int64_t slots) {
    stored_.Grow(slots);
    pending_.Grow(slots);
  }

  void PrefetchErase(int32_t slot) const {
    Prefetch(&pending_.word(slot / 64));
    Prefetch(&stored_.word(slot / 64));
  }

  // Gives whether the slot's id must go to LogRemoval. Threads may erase different slots at once.
  bool OnErase(int32_t slot) {
    pending_.Reset(slot);
    return stored_.Reset(slot);
  }

  void LogRemoval(int64_t id) {
    if (static_cast<int64_t>(removed_.size()) == capacity_) {
      // Only saves that were never committed can fill the log. The next one must then be whole.
      removed_.clear();
      removed_at_mark_ = 0;
      lost_since_base_ = lost_since_mark_ = true;
    }
    removed_.push_back(id);
  }

  // A snapshot calls MarkWord for every word of slots in use, on any threads, and then Mark.
  void MarkWord(int64_t word, uint64_t live, uint64_t changed) {
    pending_.word(word) = (committed_ ? 0 : pending_.word(word)) | changed;
    stored_.word(word) = live;
  }

  void Mark(int64_t slots) {
    removed_.reserve(slots);  // Pages are taken only as ids are logged.
    removed_at_mark_ = removed_.size();
    committed_ = lost_since_mark_ = false;
  }

  // Makes the latest mark the base.
  void Commit() {
    removed_.erase(removed_.begin(), removed_.begin() + removed_at_mark_);
    removed_at_mark_ = 0;
    lost_since_base_ = lost_since_mark_;
    committed_ = true;
  }

  // Whether `pending` and `removed` are all that happened between the base and the latest mark.
  bool complete() const { return !lost_since_base_; }
  const Bitmap& pending() const { return pending_; }
  const std::vector<int64_t>& removed() const { return removed_; }

 private:
  int64_t capacity_;
  Bitmap stored_;   // Slots whose id a snapshot has seen. Only their removal is news.
  Bitmap pending_;  // Slots that changed between the base and the latest mark.
  std::vector<int64_t> removed_;
  size_t removed_at_mark_ = 0;
  bool committed_ = false;
  bool lost_since_base_ = false;
  bool lost_since_mark_ = false;
};

}  // namespace mxrec

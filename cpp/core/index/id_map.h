// IdMap: a hash map of fixed capacity from ids to slots, each slot with a record.
//
// Layout. A bucket is one cache line: twelve one-byte tags, an overflow count and twelve slots. Ids
// are not in it but in the records, an array by slot, which a lookup has to visit anyway. So the
// buckets cost 7 bytes an id, no id value is reserved, and nearly every probe reads one line of
// buckets and one of records.
//
// Invariants.
//  - An id's home is the bucket given by the high bits of its hash, and its tag comes from the low
//    ones and is never 0, which marks a free entry. It lives in its home or, if that was full when
//    it came, in the first later bucket that had room.
//  - A bucket's overflow count is the number of ids that passed it by. A probe ends at a count of 0
//    and an erase takes its counts back, so there are no tombstones and churn never slows it.
//  - There are buckets for 4/3 of the capacity: a full map is still 25% empty.
//  - An id keeps its slot until it is erased. Free slots are chained through their records' ids.
//
// Why it is fast. Both lines of a probe are likely cache misses, so ids are found in batches, in a
// pipeline that prefetches the bucket, then the record, well before either is read.
//
// Const methods may run concurrently, and so may changes to different records.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "core/base/cpu.h"
#include "core/base/hash.h"
#include "core/base/memory.h"
#include "core/base/span.h"
#include "core/base/threads.h"
#include "core/index/change_log.h"

namespace mxrec {

// In place of a slot: an id that has none, and a place in a batch that holds no id.
inline constexpr int32_t kAbsent = -1;
inline constexpr int32_t kHole = -2;

// A run of buckets, which may wrap around.
struct Window {
  int64_t first;
  int64_t width;

  Window Piece(int64_t piece, int64_t pieces) const {
    const int64_t begin = width * piece / pieces;
    return {first + begin, width * (piece + 1) / pieces - begin};
  }
};

// Record has an int64 `id`, a bit `changed` that its users set, and Retire(), called on erasure.
template <class Record>
class IdMap {
 public:
  explicit IdMap(int64_t capacity)
      : capacity_(capacity),
        bucket_count_(BucketCount(capacity)),
        buckets_(bucket_count_),
        records_(capacity),
        live_(capacity),
        log_(capacity) {}

  static int64_t Bytes(int64_t capacity) {
    return BucketCount(capacity) * sizeof(Bucket) + capacity * sizeof(Record) +
           3 * Bitmap::Words(capacity) * sizeof(uint64_t);
  }

  int64_t bytes() const { return Bytes(capacity_) + log_.removed().size() * sizeof(int64_t); }
  int64_t capacity() const { return capacity_; }
  int64_t size() const { return size_; }
  int64_t room() const { return capacity_ - size_; }
  Record& operator[](int32_t slot) const { return records_[slot]; }

  // All live slots lie below this.
  int64_t slot_end() const { return slot_end_; }
  const Bitmap& live() const { return live_; }
  ChangeLog& log() { return log_; }
  const ChangeLog& log() const { return log_; }

  int32_t Find(int64_t id) const {
    const uint64_t hash = Mix(id);
    int64_t at = Home(hash);
    for (int64_t probes = 0; probes < bucket_count_; ++probes, at = Next(at)) {
      const Bucket& bucket = buckets_[at];
      for (uint32_t match = bucket.Match(Tag(hash)); match != 0; match &= match - 1) {
        const int32_t slot = bucket.slots[__builtin_ctz(match)];
        if (records_[slot].id == id) return slot;
      }
      if (bucket.overflow == 0) break;
    }
    return kAbsent;
  }

  // Calls visit(i, slot) for each id in order. It may insert, but not erase.
  template <class Visit>
  void FindEach(Span<const int64_t> ids, const Visit& visit) const {
    constexpr int64_t kAhead = 16, kRing = 4 * kAhead - 1;
    uint64_t hashes[kRing + 1];
    int32_t guesses[kRing + 1];
    const auto in_batch = [size = uint64_t(ids.size)](uint64_t i) { return i < size; };
    for (int64_t i = -3 * kAhead; i < ids.size; ++i) {
      if (const int64_t far = i + 3 * kAhead; in_batch(far)) {
        __builtin_prefetch(&buckets_[Home(hashes[far & kRing] = Mix(ids[far]))]);
      }
      if (const int64_t middle = i + 2 * kAhead; in_batch(middle)) {
        guesses[middle & kRing] = Guess(Home(hashes[middle & kRing]), hashes[middle & kRing]);
      }
      if (const int64_t near = i + kAhead; in_batch(near) && guesses[near & kRing] == kFurther) {
        guesses[near & kRing] = Guess(Next(Home(hashes[near & kRing])), hashes[near & kRing]);
      }
      if (i < 0) continue;
      const int32_t guess = guesses[i & kRing];
      visit(i, guess >= 0 && records_[guess].id == ids[i] ? guess : Find(ids[i]));
    }
  }

  void PrefetchHome(int64_t id) const { Prefetch(&buckets_[Home(Mix(id))]); }

  // The id must be absent and the map have room. The caller fills in the rest of the record.
  int32_t Insert(int64_t id) {
    int32_t slot = free_;
    if (slot == kAbsent) {
      slot = static_cast<int32_t>(slot_end_++);
    } else {
      free_ = static_cast<int32_t>(records_[slot].id);
    }
    const uint64_t hash = Mix(id);
    int64_t at = Home(hash);
    for (; buckets_[at].Match(0) == 0; at = Next(at)) ++buckets_[at].overflow;
    const int way = __builtin_ctz(buckets_[at].Match(0));
    buckets_[at].tags[way] = Tag(hash);
    buckets_[at].slots[way] = slot;
    records_[slot].id = id;
    records_[slot].changed = 1;
    live_.Set(slot);
    ++size_;
    return slot;
  }

  void Erase(int32_t slot) {
    const uint64_t hash = Mix(records_[slot].id);
    for (int64_t at = Home(hash); !buckets_[at].Drop(Tag(hash), slot); at = Next(at)) {
      --buckets_[at].overflow;
    }
    Retire(slot);
    records_[slot].id = free_;
    free_ = slot;
  }

  // Skips ids that are absent.
  void Remove(Span<const int64_t> ids) {
    for (int64_t i = 0; i < ids.size && size_ > 0; ++i) {
      if (i + 16 < ids.size) PrefetchHome(ids[i + 16]);
      if (const int32_t slot = Find(ids[i]); slot != kAbsent) Erase(slot);
    }
  }

  void EraseEach(Span<const int32_t> slots) {
    constexpr int64_t kAhead = 16;
    for (int64_t i = -2 * kAhead; i < slots.size; ++i) {
      if (const int64_t far = i + 2 * kAhead; far < slots.size) {
        Prefetch(&records_[slots[far]]);
        Prefetch(&live_.word(slots[far] / 64));
        log_.PrefetchErase(slots[far]);
      }
      if (i + kAhead >= 0 && i + kAhead < slots.size) PrefetchHome(records_[slots[i + kAhead]].id);
      if (i >= 0) Erase(slots[i]);
    }
  }

  void Clear() {
    ForLiveSlots([&](const std::vector<int32_t>& slots) {
      for (const int32_t slot : slots) Retire(slot);
    });
    if (slot_end_ > 0) std::memset(buckets_.data(), 0, buckets_.bytes());
    slot_end_ = 0;
    free_ = kAbsent;
  }

  // Calls visit(slots) on the live slots, a run at a time. It may erase them.
  template <class Visit>
  void ForLiveSlots(const Visit& visit) const {
    std::vector<int32_t> slots;
    for (int64_t from = 0; from < slot_end_; slots.clear()) {
      from = live_.Collect(from, slot_end_, 1024, slots);
      visit(slots);
    }
  }

  // The next `share` of all buckets from `hand`, which moves past them. A hand that sweeps keeps
  // the load even.
  Window NextWindow(double share, int64_t& hand) const {
    const int64_t width = std::min(share, 1.0) * bucket_count_ + 1;
    const Window window = {hand % bucket_count_, std::min(width, bucket_count_)};
    hand = (window.first + window.width) % bucket_count_;
    return window;
  }

  // Calls visit(slot) for the ids whose homes are in a window. Which ids those are depends on the
  // capacity and on no history, so a map refilled from a checkpoint samples the same.
  template <class Visit>
  void Sample(const Window& window, const Visit& visit) const {
    const int64_t first = window.first % bucket_count_;
    const int64_t width = window.width;
    std::vector<int32_t> slots;
    slots.reserve((width + 4) * kWays);
    int64_t at = first;
    for (int64_t seen = 1; seen <= bucket_count_; ++seen, at = Next(at)) {
      const Bucket& bucket = buckets_[at];
      for (uint32_t used = bucket.Match(0) ^ kAllWays; used != 0; used &= used - 1) {
        slots.push_back(bucket.slots[__builtin_ctz(used)]);
      }
      if (seen >= width && bucket.overflow == 0) break;
    }
    for (size_t i = 0; i < slots.size(); ++i) {
      if (i + 48 < slots.size()) Prefetch(&records_[slots[i + 48]]);
      const int64_t offset = Home(Mix(records_[slots[i]].id)) - first;
      if ((offset < 0 ? offset + bucket_count_ : offset) < width) visit(slots[i]);
    }
  }

  // Moves the records' `changed` bits into the log, for a snapshot.
  void MarkChanges() {
    ParallelRanges(Bitmap::Words(slot_end_), 1024, slot_end_, [&](int64_t word, int64_t end) {
      for (; word < end; ++word) {
        uint64_t changed = 0;
        for (uint64_t rest = live_.word(word); rest != 0; rest &= rest - 1) {
          Record& record = records_[word * 64 + __builtin_ctzll(rest)];
          if (!record.changed) continue;
          changed |= rest & -rest;
          record.changed = 0;
        }
        log_.MarkWord(word, live_.word(word), changed);
      }
    });
    log_.Mark();
  }

  // The mean number of buckets that finding a live id reads.
  double MeanProbes() const {
    int64_t passed = 0;
    for (int64_t at = 0; at < bucket_count_; ++at) passed += buckets_[at].overflow;
    return 1.0 + static_cast<double>(passed) / std::max<int64_t>(size_, 1);
  }

 private:
  static constexpr int32_t kFurther = -2;
  static constexpr int kWays = 12;
  static constexpr uint32_t kAllWays = (1 << kWays) - 1;

  struct alignas(kCacheLine) Bucket {
    uint8_t tags[kWays];
    uint32_t overflow;
    int32_t slots[kWays];

    uint32_t Match(uint8_t tag) const {
      return MatchBytes(reinterpret_cast<const uint8_t*>(this), tag) & kAllWays;
    }

    bool Drop(uint8_t tag, int32_t slot) {
      for (uint32_t match = Match(tag); match != 0; match &= match - 1) {
        if (slots[__builtin_ctz(match)] != slot) continue;
        tags[__builtin_ctz(match)] = 0;
        return true;
      }
      return false;
    }
  };
  static_assert(sizeof(Bucket) == kCacheLine);
  static_assert(kCacheLine % sizeof(Record) == 0, "a record must not straddle cache lines");

  static int64_t BucketCount(int64_t capacity) { return capacity / (kWays * 3 / 4) + 1; }
  static uint8_t Tag(uint64_t hash) { return std::max<uint8_t>(hash, 1); }
  int64_t Home(uint64_t hash) const { return Scale(hash, bucket_count_); }
  int64_t Next(int64_t at) const { return at + 1 == bucket_count_ ? 0 : at + 1; }

  // The slot of a bucket's first matching tag, or else kFurther or kAbsent. Prefetches the record
  // or bucket that a probe would read next.
  int32_t Guess(int64_t at, uint64_t hash) const {
    const Bucket& bucket = buckets_[at];
    if (const uint32_t match = bucket.Match(Tag(hash)); match != 0) {
      const int32_t slot = bucket.slots[__builtin_ctz(match)];
      Prefetch(&records_[slot]);
      return slot;
    }
    if (bucket.overflow == 0) return kAbsent;
    __builtin_prefetch(&buckets_[Next(at)]);
    return kFurther;
  }

  void Retire(int32_t slot) {
    log_.OnErase(slot, records_[slot].id);
    records_[slot].Retire();
    live_.Reset(slot);
    --size_;
  }

  int64_t capacity_;
  int64_t bucket_count_;
  Array<Bucket> buckets_;
  Array<Record> records_;
  Bitmap live_;
  ChangeLog log_;
  int64_t size_ = 0;
  int64_t slot_end_ = 0;
  int32_t free_ = kAbsent;
};

}  // namespace mxrec

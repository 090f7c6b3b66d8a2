// IdMap: a hash map of fixed capacity from ids to slots, each slot with a record.
//
//   hash of the id:  | high bits: the home bucket |  ...  | low 8 bits: the tag |
//                              |
//                              v
//   buckets    ... | bucket | bucket | bucket | ...         4/3 of the capacity, in entries
//                           /         \_______________________________
//                          | 12 tags | overflow | 12 slots, of 4 bytes |    one cache line
//                                                     |
//                        +----------------------------+-------+
//                        v                                    v
//   records    ... | id, time, tick, count, generation | ...  |     by slot; 32 bytes for a row
//   live       ... 0 1 1 0 1 ...                              |     by slot; the log has two more
//   free       | slot | slot | ...                            |     a stack of erased slots
//                                                             v
//                                        the row store's rows and state, by the same slot
//
// Ids are not in the buckets but in the records, which a lookup has to visit anyway. So the buckets
// cost 7 bytes an id, no id value is reserved, and nearly every probe reads one line of buckets and
// one of records.
//
// Invariants.
//  - An id's home is the bucket given by the high bits of its hash, and its tag comes from the low
//    ones and is never 0, which marks a free entry. It lives in its home or, if that was full when
//    it came, in the first later bucket that had room.
//  - A bucket's overflow count is the number of ids that passed it by. A probe ends at a count of 0
//    and an erase takes its counts back, so there are no tombstones and churn never slows it.
//  - There are buckets for 4/3 of the capacity: a full map is still 25% empty.
//  - An id keeps its slot until it is erased. The slot erased last is the next one given.
//
// A map may begin with memory for only some of its slots, its reach, and grow. Slots do not depend
// on the buckets, and a map is sampled only when it is full, so that changes no result.
//
// Why it is fast. Both lines of a probe are likely cache misses, so ids are found in blocks: all
// of a block's buckets are prefetched, then all of its records, well before either is read.
//
// Many threads insert and erase at once, without locks. The caller sorts the ids into stripes,
// which are runs of buckets, and one task owns each. The few ids whose probes leave their stripe
// are put off until all tasks have ended. Stripes never depend on the number of threads, so nor do
// slots.
//
// Const methods may run concurrently, and so may changes to different records.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <vector>

#include "core/base/buffer.h"
#include "core/base/cpu.h"
#include "core/base/error.h"
#include "core/base/hash.h"
#include "core/base/memory.h"
#include "core/base/span.h"
#include "core/base/threads.h"
#include "core/batch/slots.h"
#include "core/index/change_log.h"

namespace mxrec {

// A run of buckets, which may wrap around.
struct Window {
  int64_t first;
  int64_t width;

  Window Stripe(int64_t stripe, int64_t stripes) const {
    const int64_t begin = width * stripe / stripes;
    return {first + begin, width * (stripe + 1) / stripes - begin};
  }
};

// A list for each stripe of a window. An item in another's list costs time, and does no harm.
template <class T>
using Stripes = std::vector<std::vector<T>>;

// Where each list would begin if they were joined, and then their total size.
template <class T>
std::vector<int64_t> Offsets(const Stripes<T>& lists) {
  std::vector<int64_t> offsets(lists.size() + 1);
  for (size_t i = 0; i < lists.size(); ++i) offsets[i + 1] = offsets[i] + lists[i].size();
  return offsets;
}

// Record has an int64 `id`, a bit `changed` that its users set, and Retire(), called on erasure.
template <class Record>
class IdMap {
 public:
  explicit IdMap(int64_t capacity) : IdMap(capacity, capacity) {}
  IdMap(int64_t capacity, int64_t reach)
      : capacity_(capacity),
        reach_(reach),
        bucket_count_(BucketCount(reach)),
        buckets_(bucket_count_),
        records_(reach),
        live_(reach),
        free_(reach),
        log_(capacity, reach) {}

  static int64_t Bytes(int64_t capacity) {
    return BucketCount(capacity) * sizeof(Bucket) + capacity * sizeof(Record) +
           3 * Bitmap::Words(capacity) * sizeof(uint64_t);
  }

  int64_t bytes() const {
    return buckets_.bytes() + records_.bytes() + 3 * live_.bytes() +
           log_.removed().size() * sizeof(int64_t);
  }
  int64_t capacity() const { return capacity_; }
  int64_t size() const { return size_; }
  int64_t room() const { return capacity_ - size_; }
  Record& operator[](int32_t slot) const { return records_[slot]; }

  // The slots that have memory. It never falls, and any thread may ask at any time.
  int64_t reach() const { return reach_; }

  // Makes sure of memory for that many more ids, as far as there is room for them. To grow, it
  // first calls grow(slots) for what others keep by slot. If it throws, the map holds what it held.
  template <class Grow>
  void Expect(int64_t ids, const Grow& grow) {
    const int64_t needed = std::min(size_ + ids, capacity_);
    if (needed <= reach_) return;
    const int64_t ample = std::clamp(reach_ + reach_ / 8 + 1024, needed, capacity_);
    try {
      grow(ample);
      GrowTo(ample);
    } catch (const Error&) {
      grow(needed);
      GrowTo(needed);
    }
  }
  void Expect(int64_t ids) {
    Expect(ids, [](int64_t) {});
  }

  // All live slots lie below this.
  int64_t slot_end() const { return slot_end_; }
  Window all_buckets() const { return {0, bucket_count_}; }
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

  // Writes each id's slot, or kAbsent.
  void FindAll(Span<const int64_t> ids, int32_t* slots) const {
    for (int64_t begin = 0; begin < ids.size; begin += kBlock) {
      FindBlock(ids.data + begin, std::min(kBlock, ids.size - begin), slots + begin);
    }
  }

  // Calls visit(i, slot) for each id in order, while its record is in the cache. If that inserts
  // an id which comes again, it may still be given kAbsent.
  template <class Visit>
  void FindEach(Span<const int64_t> ids, const Visit& visit) const {
    int32_t slots[kBlock];
    for (int64_t begin = 0; begin < ids.size; begin += kBlock) {
      const int64_t size = std::min(kBlock, ids.size - begin);
      FindBlock(ids.data + begin, size, slots);
      for (int64_t i = 0; i < size; ++i) visit(begin + i, slots[i]);
    }
  }

  void PrefetchHome(int64_t id) const { Prefetch(&buckets_[Home(Mix(id))]); }

  // The id must be absent and the map expect it. The caller fills in the rest of the record.
  int32_t Insert(int64_t id) {
    const int32_t slot = FreeSlot(0);
    Occupy(slot, id);
    Link(slot, kEverywhere);
    TakeSlots(1);
    return slot;
  }

  // Inserts items with an `id` each, from stripes of all buckets, and calls fill(stripe, i, slot)
  // for each on the stripe's thread. That must not throw. If this does, nothing has changed.
  template <class Item, class Fill>
  void InsertAll(const Stripes<Item>& items, const Fill& fill) {
    const std::vector<int64_t> offsets = Offsets(items);
    if (offsets.back() == 0) return;
    Leftovers<int32_t> unlinked(offsets);
    ParallelFor(items.size(), kLookupsPerChange * offsets.back(), [&](int64_t stripe) {
      const Span<const Item> own = items[stripe];
      const Window owned = all_buckets().Stripe(stripe, items.size());
      for (int64_t i = -kAhead; i < own.size; ++i) {
        if (i + kAhead < own.size) {
          PrefetchHome(own[i + kAhead].id);
          PrefetchSlot(FreeSlot(offsets[stripe] + i + kAhead));
        }
        if (i < 0) continue;
        const int32_t slot = FreeSlot(offsets[stripe] + i);
        Occupy(slot, own[i].id);
        if (!Link(slot, owned)) unlinked.Add(stripe, slot);
        fill(stripe, i, slot);
      }
    });
    unlinked.ForEach([&](int32_t slot) { Link(slot, kEverywhere); });
    TakeSlots(offsets.back());
  }

  void Erase(int32_t slot) {
    Unlink(slot, kEverywhere);
    if (Vacate(slot)) log_.LogRemoval(records_[slot].id);
    free_[free_count()] = slot;
    --size_;
  }

  // The records keep their ids until their slots are given again. If it throws, nothing has
  // changed.
  void EraseAll(const Window& window, const Stripes<int32_t>& slots) {
    const std::vector<int64_t> offsets = Offsets(slots);
    if (offsets.back() == 0) return;
    Leftovers<int32_t> linked(offsets);
    Leftovers<int64_t> unlogged(offsets);
    ParallelFor(slots.size(), kLookupsPerChange * offsets.back(), [&](int64_t stripe) {
      const Span<const int32_t> own = slots[stripe];
      Window owned = window.Stripe(stripe, slots.size());
      owned.first %= bucket_count_;
      for (int64_t i = -2 * kAhead; i < own.size; ++i) {
        if (const int64_t far = i + 2 * kAhead; far < own.size) {
          PrefetchSlot(own[far]);
          log_.PrefetchErase(own[far]);
        }
        if (i + kAhead >= 0 && i + kAhead < own.size) PrefetchHome(records_[own[i + kAhead]].id);
        if (i < 0) continue;
        if (!Unlink(own[i], owned)) linked.Add(stripe, own[i]);
        if (Vacate(own[i])) unlogged.Add(stripe, records_[own[i]].id);
        free_[free_count() + offsets[stripe] + i] = own[i];
      }
    });
    linked.ForEach([&](int32_t slot) { Unlink(slot, kEverywhere); });
    unlogged.ForEach([&](int64_t id) { log_.LogRemoval(id); });
    size_ -= offsets.back();
  }

  // Skips ids that are absent.
  void Remove(Span<const int64_t> ids) {
    for (int64_t i = 0; i < ids.size && size_ > 0; ++i) {
      if (i + 16 < ids.size) PrefetchHome(ids[i + 16]);
      if (const int32_t slot = Find(ids[i]); slot != kAbsent) Erase(slot);
    }
  }

  void Clear() {
    ForLiveSlots([&](const std::vector<int32_t>& slots) {
      for (const int32_t slot : slots) {
        if (Vacate(slot)) log_.LogRemoval(records_[slot].id);
      }
    });
    if (slot_end_ > 0) std::memset(buckets_.data(), 0, buckets_.bytes());
    size_ = slot_end_ = 0;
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

  std::vector<int32_t> LiveSlots() const {
    std::vector<int32_t> slots;
    slots.reserve(size_);
    live_.Collect(0, slot_end_, size_, slots);
    return slots;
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
      if (Depth(Home(Mix(records_[slots[i]].id)), {first, width}) < width) visit(slots[i]);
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
    log_.Mark(reach_);
  }

  // The mean number of buckets that finding a live id reads.
  double MeanProbes() const {
    int64_t passed = 0;
    for (int64_t at = 0; at < bucket_count_; ++at) passed += buckets_[at].overflow;
    return 1.0 + static_cast<double>(passed) / std::max<int64_t>(size_, 1);
  }

 private:
  static constexpr int64_t kAhead = 16;
  static constexpr int64_t kLookupsPerChange = 8;  // What an insert or an erasure costs.
  static constexpr Window kEverywhere = {0, INT64_MAX};
  static constexpr int64_t kBlock = 256;  // The ids that are found together.
  static constexpr int kWays = 12;
  static constexpr uint32_t kAllWays = (1 << kWays) - 1;

  struct alignas(kCacheLine) Bucket {
    uint8_t tags[kWays];
    uint32_t overflow;
    int32_t slots[kWays];

    uint32_t Match(uint8_t tag) const {
      return MatchBytes(reinterpret_cast<const uint8_t*>(this), tag) & kAllWays;
    }

    // The entry that holds this slot, or -1.
    int WayOf(uint8_t tag, int32_t slot) const {
      for (uint32_t match = Match(tag); match != 0; match &= match - 1) {
        if (slots[__builtin_ctz(match)] == slot) return __builtin_ctz(match);
      }
      return -1;
    }
  };
  static_assert(sizeof(Bucket) == kCacheLine);
  static_assert(kCacheLine % sizeof(Record) == 0, "a record must not straddle cache lines");

  // What the stripes' tasks leave for one thread. It has room for all their items from the start.
  template <class T>
  class Leftovers {
   public:
    explicit Leftovers(const std::vector<int64_t>& offsets) : items_(offsets.back()) {
      lists_.reserve(offsets.size());
      for (const int64_t offset : offsets) lists_.push_back({offset, offset});
    }

    void Add(int64_t stripe, T item) { items_[lists_[stripe].end++] = item; }

    template <class Visit>
    void ForEach(const Visit& visit) const {
      for (const List& list : lists_) std::for_each(&items_[list.begin], &items_[list.end], visit);
    }

   private:
    struct alignas(kCacheLine) List {
      int64_t begin, end;
    };
    Buffer<T> items_;
    std::vector<List> lists_;
  };

  static int64_t BucketCount(int64_t capacity) { return capacity / (kWays * 3 / 4) + 1; }
  static uint8_t Tag(uint64_t hash) { return std::max<uint8_t>(hash, 1); }
  int64_t Home(uint64_t hash) const { return Scale(hash, bucket_count_); }
  int64_t Next(int64_t at) const { return at + 1 == bucket_count_ ? 0 : at + 1; }

  void GrowTo(int64_t slots) {
    records_.Grow(slots);
    live_.Grow(slots);
    log_.Grow(slots);
    LazyArray<int32_t> free(slots);
    std::copy_n(&free_[0], free_count(), &free[0]);
    free_ = std::move(free);
    if (BucketCount(slots) > bucket_count_) Rehash(BucketCount(std::min(2 * slots, capacity_)));
    reach_ = slots;
  }

  void Rehash(int64_t count) {
    buckets_ = Array<Bucket>(count);
    bucket_count_ = count;
    for (int64_t slot = 0; slot < slot_end_; ++slot) {
      if (slot + kAhead < slot_end_) PrefetchHome(records_[slot + kAhead].id);
      if (live_.Has(slot)) Link(slot, kEverywhere);
    }
  }

  // Each pass prefetches what the next one reads, and none has a branch that depends on an id. Most
  // ids are settled by the first matching tag of their home, or by there being none.
  void FindBlock(const int64_t* ids, int64_t size, int32_t* slots) const {
    const Bucket* homes[kBlock];
    uint8_t tags[kBlock], unsettled[kBlock];
    const Bucket* const buckets = buckets_.data();
    const Record* const records = records_.data();
    const int64_t bucket_count = bucket_count_;
    for (int64_t i = 0; i < size; ++i) {
      const uint64_t hash = Mix(ids[i]);
      Prefetch(homes[i] = buckets + Scale(hash, bucket_count));
      tags[i] = Tag(hash);
    }
    for (int64_t i = 0; i < size; ++i) {
      const uint32_t match = homes[i]->Match(tags[i]);
      const int32_t absent = -(match == 0);
      const int32_t slot = homes[i]->slots[__builtin_ctz(match | 1 << (kWays - 1))] & ~absent;
      Prefetch(records + slot);
      slots[i] = slot | absent;
    }
    int64_t left = 0;
    for (int64_t i = 0; i < size; ++i) {
      const int32_t absent = slots[i] >> 31;
      const uint64_t other = records[slots[i] & ~absent].id ^ ids[i];
      unsettled[left] = static_cast<uint8_t>(i);
      left += ((other & ~int64_t{absent}) | (homes[i]->overflow & absent)) != 0;
    }
    for (int64_t k = 0; k < left; ++k) {
      const Bucket* const home = homes[unsettled[k]];
      const uint32_t match = home->Match(tags[unsettled[k]]), second = match & (match - 1);
      if (second != 0) {
        Prefetch(records + home->slots[__builtin_ctz(second)]);
      } else {
        Prefetch(buckets + Next(home - buckets));
      }
    }
    for (int64_t k = 0; k < left; ++k) slots[unsettled[k]] = Find(ids[unsettled[k]]);
  }

  int64_t free_count() const { return slot_end_ - size_; }

  // The slot that the n-th insert from now will get.
  int32_t FreeSlot(int64_t n) const {
    return n < free_count() ? free_[free_count() - 1 - n] : static_cast<int32_t>(size_ + n);
  }

  void TakeSlots(int64_t count) { slot_end_ = std::max(slot_end_, size_ += count); }

  void PrefetchSlot(int32_t slot) const {
    Prefetch(&records_[slot]);
    Prefetch(&live_.word(slot / 64));
  }

  void Occupy(int32_t slot, int64_t id) {
    records_[slot].id = id;
    records_[slot].changed = 1;
    live_.Set(slot);
  }

  // Gives whether the log must hear of the id.
  bool Vacate(int32_t slot) {
    records_[slot].Retire();
    live_.Reset(slot);
    return log_.OnErase(slot);
  }

  // How far into a window a bucket lies.
  int64_t Depth(int64_t at, const Window& window) const {
    return at - window.first + (at < window.first ? bucket_count_ : 0);
  }

  // The first bucket from `home` that is wanted, or -1 if the way there is not all in the window.
  template <class Wanted>
  int64_t Seek(int64_t home, const Window& owned, const Wanted& wanted) const {
    for (int64_t left = owned.width - Depth(home, owned); left > 0; --left, home = Next(home)) {
      if (wanted(buckets_[home])) return home;
    }
    return -1;
  }

  // These two enter a slot in the buckets and take it out. They give false, and do nothing, if that
  // would touch a bucket outside the window.
  bool Link(int32_t slot, const Window& owned) {
    const uint64_t hash = Mix(records_[slot].id);
    const int64_t end = Seek(Home(hash), owned, [](const Bucket& b) { return b.Match(0) != 0; });
    if (end < 0) return false;
    for (int64_t at = Home(hash); at != end; at = Next(at)) ++buckets_[at].overflow;
    const int way = __builtin_ctz(buckets_[end].Match(0));
    buckets_[end].tags[way] = Tag(hash);
    buckets_[end].slots[way] = slot;
    return true;
  }

  bool Unlink(int32_t slot, const Window& owned) {
    const uint64_t hash = Mix(records_[slot].id);
    int way = 0;
    const int64_t end = Seek(
        Home(hash), owned, [&](const Bucket& b) { return (way = b.WayOf(Tag(hash), slot)) >= 0; });
    if (end < 0) return false;
    for (int64_t at = Home(hash); at != end; at = Next(at)) --buckets_[at].overflow;
    buckets_[end].tags[way] = 0;
    return true;
  }

  int64_t capacity_;
  std::atomic<int64_t> reach_;
  int64_t bucket_count_;
  Array<Bucket> buckets_;
  Array<Record> records_;
  Bitmap live_;
  LazyArray<int32_t> free_;
  ChangeLog log_;
  int64_t size_ = 0;
  int64_t slot_end_ = 0;
};

}  // namespace mxrec

#include "core/index/index.h"

#include <algorithm>
#include <atomic>

#include "core/base/buffer.h"
#include "core/base/error.h"
#include "core/base/threads.h"

namespace mxrec {
namespace {

int64_t CandidateCapacity(const IndexOptions& options) {
  return options.counts_ids() ? options.admission_capacity : 0;
}

int64_t AtFirst(const IndexOptions& options, int64_t capacity) {
  return options.preallocate ? capacity : std::min<int64_t>(capacity, 1);
}

}  // namespace

Index::Index(const IndexOptions& options)
    : options_(options),
      rows_(options.capacity, FirstReach(options)),
      candidates_(CandidateCapacity(options), AtFirst(options, CandidateCapacity(options))) {}

int64_t Index::FirstReach(const IndexOptions& options) {
  return AtFirst(options, options.capacity);
}

int64_t Index::Bytes(const IndexOptions& options) {
  return IdMap<RowRecord>::Bytes(FirstReach(options)) +
         CandidateMap::Bytes(AtFirst(options, CandidateCapacity(options)));
}

void Index::ExpectRows(int64_t new_ids) {
  rows_.Expect(new_ids, [&](int64_t slots) {
    grow_(slots);
    if (pins_.bytes() > 0) pins_.Reserve(slots);
  });
}

void Index::RequireRoom(int64_t new_ids) const {
  if (new_ids <= rows_.room()) return;
  Fail(Code::kResourceExhausted, "it is full: ", new_ids, " new ids need rows, and ", rows_.room(),
       " of its ", rows_.capacity(),
       " are free. Raise device_vocabulary_size, or evict rows. Or choose on_full: \"lru\" and "
       "\"lfu\" replace the least recently or least often used rows, and \"default\" lets new ids "
       "read default_value untrained");
}

void Index::Find(const Batch& batch, int64_t begin, int64_t end, int32_t* slots) const {
  rows_.FindAll({batch.ids.data + begin, end - begin}, slots);
  if (!batch.HasPadding()) return;
  for (int64_t i = begin; i < end; ++i) {
    if (batch.IsPadding(i)) slots[i - begin] = kPadding;
  }
}

bool Index::StillHolds(const LookupContext& context, int64_t group) const {
  const int32_t slot = context.slots[group];
  return slot != kAbsent &&
         static_cast<int32_t>(rows_[slot].generation) == context.generations[group];
}

void Index::Redeem(const LookupContext& context, int64_t part, int32_t* slots) const {
  const int64_t start = context.grouping.starts[part];
  const int64_t size = context.grouping.sizes[part];
  std::copy_n(context.slots + start, size, slots);
  if (IsCurrent(context)) return;
  for (int64_t i = 0; i < size; ++i) {
    if (i + 32 < size && slots[i + 32] != kAbsent) Prefetch(&rows_[slots[i + 32]]);
    if (!StillHolds(context, start + i)) slots[i] = kAbsent;
  }
}

void Index::NoteChanges(Span<const int32_t> slots) {
  for (const int32_t slot : slots) {
    if (slot != kAbsent) rows_[slot].changed = 1;
  }
}

void Index::ChangePins(const LookupContext& context, int32_t change) {
  std::atomic<int64_t> rows{0};
  ParallelFor(context.grouping.parts, context.header->ids, [&](int64_t part) {
    const int64_t size = context.grouping.sizes[part];
    const Buffer<int32_t> slots(size);
    Redeem(context, part, slots.data());
    int64_t own = 0;
    for (int64_t i = 0; i < size; ++i) {
      if (i + 32 < size && slots[i + 32] != kAbsent) pins_.Foresee(slots[i + 32]);
      if (slots[i] != kAbsent) own += pins_.Change(slots[i], change);
    }
    rows += own;
  });
  pins_.Settle(rows);
}

Turnover Index::Claim(Span<const int64_t> ids, int32_t* slots) {
  if (ids.size > reach() - rows_.size()) {
    std::vector<int64_t> missing;
    rows_.FindEach(ids, [&](int64_t i, int32_t slot) {
      if (slot == kAbsent) missing.push_back(ids[i]);
    });
    std::sort(missing.begin(), missing.end());
    const int64_t new_ids = std::unique(missing.begin(), missing.end()) - missing.begin();
    RequireRoom(new_ids);
    ExpectRows(new_ids);
  }
  const int64_t time = Clock();
  Turnover fresh;
  fresh.ids.reserve(std::min(ids.size, rows_.room()));
  fresh.slots.reserve(fresh.ids.capacity());
  rows_.FindEach(ids, [&](int64_t i, int32_t slot) {
    if (slot == kAbsent) slot = rows_.Find(ids[i]);
    if (slot == kAbsent) {
      slot = rows_.Insert(ids[i]);
      rows_[slot].time = time;
      rows_[slot].count = 0;
      fresh.ids.push_back(ids[i]);
      fresh.slots.push_back(slot);
    }
    RowRecord& row = rows_[slots[i] = slot];
    row.time = std::max(row.time, time);
    row.tick = counters_.tick;
    row.changed = 1;
  });
  RemoveCandidates(fresh.ids);
  return fresh;
}

void Index::RemoveRows(Span<const int64_t> ids) {
  if (pins_.rows() > 0) {
    rows_.FindEach(ids, [&](int64_t, int32_t slot) {
      if (slot != kAbsent) pins_.Drop(slot);
    });
  }
  rows_.Remove(ids);
  ++epoch_;
}

void Index::RemoveCandidates(Span<const int64_t> ids) { candidates_.Remove(ids); }

void Index::Clear() {
  pins_.DropAll(rows_.slot_end());
  rows_.Clear();
  candidates_.Clear();
  dates_again_ = false;
  ++epoch_;
}

void Index::MarkChanges() {
  rows_.MarkChanges();
  candidates_.MarkChanges();
  ++epoch_;
}

}  // namespace mxrec

#include "core/storage/tiered_rows.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <unordered_set>
#include <utility>

#include "core/base/cpu.h"
#include "core/base/error.h"
#include "core/base/threads.h"

namespace mxrec {
namespace {

// Calls work(begin, end) on pieces of [0, size), so that records pass through little memory.
template <class Work>
void InPieces(int64_t size, int64_t record_bytes, const Work& work) {
  const int64_t length = (16 << 20) / record_bytes;
  for (int64_t begin = 0; begin < size; begin += length) {
    work(begin, std::min(size, begin + length));
  }
}

}  // namespace

// Some slots by tier.
struct TieredRows::Split {
  Split(const CacheSlots& all, Span<const int32_t> slots)
      : cache_slots(slots.begin(), slots.end()),
        places(all.Translate({cache_slots.data(), slots.size})) {
    for (const int32_t place : places) below.push_back(std::exchange(cache_slots[place], kAbsent));
  }

  std::vector<int32_t> cache_slots;  // For each slot, or kAbsent.
  std::vector<int32_t> places;       // Where among the slots those without a cache slot are,
  std::vector<int32_t> below;        // and which they are.
};

class TieredRows::DiskFetch final : public Fetch {
 public:
  DiskFetch(TieredRows& rows, const LookupContext& context, std::vector<int32_t> slots)
      : rows_(rows),
        context_(context),
        disk_(rows.disk_),
        slots_(std::move(slots)),
        records_(slots_.size() * disk_->record_bytes()) {}

  void Wait() override { entries_ = disk_->Read(slots_, records_.data()); }

  void Finish(Latest latest) override {
    // Another call may have moved, changed or freed some of the rows meanwhile.
    const std::vector<int32_t> missing = rows_.cache_slots_.Missing(context_);
    const std::vector<DiskRows::Entry> present = rows_.disk_->Entries(missing);
    std::vector<const char*> records(missing.size());
    std::vector<int32_t> late;
    for (size_t i = 0, read = 0; i < missing.size(); ++i) {
      size_t at = read;  // Both lists are in the lookup context's order.
      while (at < slots_.size() && slots_[at] != missing[i]) ++at;
      if (at < slots_.size()) read = at + 1;
      if (at < slots_.size() && disk_ == rows_.disk_ && entries_[at].exists() &&
          entries_[at] == present[i]) {
        records[i] = &records_[at * disk_->record_bytes()];
      } else {
        late.push_back(missing[i]);
      }
    }
    const Buffer<char> late_records = rows_.ReadRecords(late);
    const RowFormat& format = rows_.format();
    for (size_t i = 0, next = 0; i < missing.size(); ++i) {
      if (records[i] == nullptr) records[i] = &late_records[next++ * format.record_bytes()];
    }

    const std::vector<int32_t> cache_slots = rows_.TakeCacheSlots(missing, latest);
    for (size_t i = 0; i < cache_slots.size(); ++i) {
      std::copy_n(records[i], format.values.bytes(), rows_.values(cache_slots[i]));
      std::copy_n(records[i] + format.values.bytes(), format.state.bytes(),
                  rows_.state(cache_slots[i]));
    }
    rows_.fetched_ += cache_slots.size();
  }

 private:
  TieredRows& rows_;
  const LookupContext context_;
  const std::shared_ptr<DiskRows> disk_;
  const std::vector<int32_t> slots_;
  const Buffer<char> records_;
  std::vector<DiskRows::Entry> entries_;
};

TieredRows::TieredRows(const RowOptions& options)
    : HostRows(options),
      cache_slots_(options.index, options.capacity - options.storage.disk_capacity),
      disk_(NewDisk(format())) {}

std::shared_ptr<DiskRows> TieredRows::NewDisk(const RowFormat& format) const {
  const StorageOptions& storage = options_.storage;
  return std::make_shared<DiskRows>(storage.folder, options_.name, storage.disk_capacity,
                                    format.record_bytes(), options_.index.reach());
}

int64_t TieredRows::bytes() const {
  return HostRows::bytes() + cache_slots_.bytes() + disk_->memory_bytes();
}

void TieredRows::Grow(int64_t slots) {
  HostRows::Grow(slots);
  cache_slots_.Grow(slots);
  disk_->Grow(slots);
}

void TieredRows::Expect(const StateLayout& next) {
  if (next.width() > 0 && !layout().Matches(next) && !next_disk_) {
    next_disk_ = NewDisk(FormatFor(next));
  }
}

void TieredRows::Clear() {
  cache_slots_.Reset();
  disk_->DropAll();
}

void TieredRows::Flush() { std::atomic_load(&disk_)->Flush(); }

void TieredRows::RequireSound() {
  if (disk_->stuck()) disk_->Flush();
}

std::vector<int32_t> TieredRows::InReadingOrder(std::vector<int32_t> slots) const {
  return disk_->Sorted(slots);
}

// The rows go to a new file, since their records change in length.
void TieredRows::RestartState(const StateLayout& layout, int64_t slot_end) {
  const RowFormat next = FormatFor(layout);
  if (layout.width() + this->layout().width() == 0) return HostRows::RestartState(layout, slot_end);
  std::shared_ptr<DiskRows> disk = std::exchange(next_disk_, nullptr);
  if (disk && disk->record_bytes() != next.record_bytes()) disk = nullptr;
  if (!disk) disk = NewDisk(next);
  disk->Grow(options_.index.reach());
  std::vector<int32_t> live;
  options_.index.rows().live().Collect(0, slot_end, slot_end, live);
  const std::vector<int32_t> slots = disk_->Sorted(Split(cache_slots_, live).below);
  InPieces(slots.size(), next.record_bytes(), [&](int64_t begin, int64_t end) {
    const Span<const int32_t> piece(&slots[begin], end - begin);
    const Buffer<char> old = ReadRecords(piece);
    Buffer<char> records(piece.size * next.record_bytes());
    for (int64_t i = 0; i < piece.size; ++i) {
      char* const record = &records[i * next.record_bytes()];
      std::copy_n(&old[i * format().record_bytes()], next.values.bytes(), record);
      next.state.Pack(layout.first.data(), record + next.values.bytes());
    }
    disk->Put(piece, std::move(records));
    disk->Flush();
  });
  HostRows::RestartState(layout, slot_end);
  std::atomic_store(&disk_, disk);
}

Buffer<char> TieredRows::ReadRecords(Span<const int32_t> slots) const {
  Buffer<char> records(slots.size * format().record_bytes());
  const std::vector<DiskRows::Entry> entries = disk_->Read(slots, records.data());
  for (int64_t i = 0; i < slots.size; ++i) {
    if (entries[i].exists()) continue;
    char* const record = &records[i * format().record_bytes()];
    WriteFirstState(std::fill_n(record, format().values.bytes(), 0));
  }
  return records;
}

// Gives each of the slots a cache slot, whose row goes down. If it throws, nothing has changed.
std::vector<int32_t> TieredRows::TakeCacheSlots(Span<const int32_t> slots, Latest latest) {
  if (slots.empty()) return {};
  const std::vector<int32_t> cache_slots = cache_slots_.Choose(slots.size, latest);
  const RowFormat& format = this->format();
  std::vector<int32_t> leaving;
  Buffer<char> records(slots.size * format.record_bytes());
  for (const int32_t cache_slot : cache_slots) {
    if (!options_.index.rows().live().Has(cache_slots_.SlotOf(cache_slot))) continue;
    char* const record = &records[leaving.size() * format.record_bytes()];
    std::copy_n(state(cache_slot), format.state.bytes(),
                std::copy_n(values(cache_slot), format.values.bytes(), record));
    leaving.push_back(cache_slots_.SlotOf(cache_slot));
  }
  disk_->Put(leaving, std::move(records), slots);
  for (int64_t i = 0; i < slots.size; ++i) cache_slots_.Give(cache_slots[i], slots[i]);
  return cache_slots;
}

void TieredRows::Start(const Turnover& fresh) {
  Split split(cache_slots_, fresh.slots);
  const std::vector<int32_t> taken = TakeCacheSlots(split.below, Latest::kSpared);
  for (size_t i = 0; i < taken.size(); ++i) split.cache_slots[split.places[i]] = taken[i];
  StartAt(split.cache_slots, fresh);
}

std::unique_ptr<Fetch> TieredRows::BeginFetch(const LookupContext& context) {
  std::vector<int32_t> missing = cache_slots_.Missing(context);
  if (missing.empty()) return nullptr;
  return std::make_unique<DiskFetch>(*this, context, std::move(missing));
}

void TieredRows::Read(const Bags& bags, const Locate& locate, float* out) const {
  const int64_t size = bags.positions();
  const Buffer<int32_t> slots(size);
  std::atomic<bool> all_above{true};
  const auto locate_cache_slots = [&](int64_t begin, int64_t end, int32_t* at) {
    locate(begin, end, at);
    std::copy(at, at + (end - begin), slots.data() + begin);
    for (const int32_t place : cache_slots_.Translate({at, end - begin})) {
      at[place] = kAbsent;
      all_above.store(false, std::memory_order_relaxed);
    }
  };
  HostRows::Read(bags, locate_cache_slots, out);
  if (all_above) return;

  // Once more, from a copy of the distinct rows.
  const Buffer<int32_t> places(size);
  const Buffer<int64_t> wide(size);
  ParallelRanges(size, 4096, size, [&](int64_t begin, int64_t end) {
    std::copy(&slots[begin], &slots[end], &wide[begin]);
  });
  Distinct distinct({{wide.data(), size}}, 1);
  std::vector<int64_t> found(distinct.size()), counts(distinct.size());
  int64_t count;
  distinct.Write(found.data(), counts.data(), places.data(), &count);
  const Buffer<float> rows(count * options_.dim);
  Get(std::vector<int32_t>(found.begin(), found.end()), rows.data(), nullptr);
  const auto locate_copies = [&](int64_t i, int64_t end, int32_t* at) {
    for (; i < end; ++i) *at++ = slots[i] < 0 ? slots[i] : places[i];
  };
  ReadRows({rows.data(), fills_.data(), options_.dim}, bags, locate_copies, out);
}

int64_t TieredRows::Update(Span<const int32_t> slots, const float* gradients,
                           const RuleStep& step) {
  if (cache_slots_.AreSlots()) return HostRows::Update(slots, gradients, step);
  const Split split(cache_slots_, slots);
  const int64_t skipped = split.below.empty() ? 0 : UpdateBelow(split, gradients, step);
  return skipped + UpdateAt(slots, split.cache_slots.data(), values(0), state(0), gradients, step);
}

// For rows that other lookups have sent down since their own.
int64_t TieredRows::UpdateBelow(const Split& split, const float* gradients, const RuleStep& step) {
  Buffer<char> records = ReadRecords(split.below);
  int64_t skipped = 0;
  const int32_t only = 0;
  for (size_t i = 0; i < split.below.size(); ++i) {
    char* const record = &records[i * format().record_bytes()];
    skipped += UpdateAt({&split.below[i], 1}, &only, record, record + format().values.bytes(),
                        gradients + split.places[i] * options_.dim, step);
  }
  disk_->Put(split.below, std::move(records));
  disk_->Flush();
  return skipped;
}

void TieredRows::Get(Span<const int32_t> slots, float* values, float* state) const {
  const Split split(cache_slots_, slots);
  HostRows::Get(split.cache_slots, values, state);
  const RowFormat& format = this->format();
  InPieces(split.below.size(), format.record_bytes(), [&](int64_t begin, int64_t end) {
    const Buffer<char> records = ReadRecords({&split.below[begin], end - begin});
    for (const char* record = records.data(); begin < end; record += format.record_bytes()) {
      const int64_t place = split.places[begin++];
      format.values.Unpack(record, values + place * options_.dim);
      if (state == nullptr) continue;
      format.state.Unpack(record + format.values.bytes(), state + place * layout().width());
    }
  });
}

void TieredRows::Put(Span<const int32_t> slots, const float* values, const float* state) {
  const Split split(cache_slots_, slots);
  const RowFormat& format = this->format();
  InPieces(split.below.size(), format.record_bytes(), [&](int64_t begin, int64_t end) {
    std::vector<int32_t> distinct, places;
    std::unordered_set<int32_t> seen(end - begin);
    for (int64_t i = end; i-- > begin;) {
      if (!seen.insert(split.below[i]).second) continue;
      distinct.push_back(split.below[i]);
      places.push_back(split.places[i]);
    }
    Buffer<char> records = state == nullptr ? ReadRecords(distinct)
                                            : Buffer<char>(distinct.size() * format.record_bytes());
    for (size_t i = 0; i < places.size(); ++i) {
      char* const record = &records[i * format.record_bytes()];
      format.values.Pack(values + places[i] * options_.dim, record);
      if (state == nullptr) continue;
      format.state.Pack(state + places[i] * layout().width(), record + format.values.bytes());
    }
    disk_->Put(distinct, std::move(records));
    disk_->Flush();
  });
  HostRows::Put(split.cache_slots, values, state);
}

void TieredRows::Blank(Span<const int32_t> slots) {
  const Split split(cache_slots_, slots);
  disk_->Put({}, Buffer<char>(0), split.below);
  HostRows::Blank(split.cache_slots);
}

std::shared_ptr<CowSnapshot> TieredRows::TakeCowSnapshot(std::vector<int32_t>) {
  Fail(Code::kFailedPrecondition, "its rows on the disk cannot have a copy-on-write snapshot");
}

}  // namespace mxrec

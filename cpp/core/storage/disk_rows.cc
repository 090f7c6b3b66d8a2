#include "core/storage/disk_rows.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/base/error.h"
#include "core/base/hash.h"

namespace mxrec {
namespace {

constexpr int64_t kRunBytes = 256 << 10;
constexpr int64_t kBytesAtOnce = 8 << 20;
// A gap that is shorter than this costs less to read or write than a request of its own does.
constexpr int64_t kReadGap = 4 << 10, kWriteGap = 32 << 10;

using Places = std::vector<std::pair<uint32_t, int32_t>>;

uint64_t Fold(uint64_t a, uint64_t b) {
  const unsigned __int128 product = static_cast<unsigned __int128>(a) * b;
  return static_cast<uint64_t>(product >> 64) ^ static_cast<uint64_t>(product);
}

}  // namespace

// The transfers that cover some rising places from `begin` on, as many as one buffer should hold.
struct DiskRows::Extents {
  Extents(const DiskRows& rows, const Places& places, size_t begin, int64_t gap) {
    const int64_t sector = rows.file_.sector();
    int64_t bytes = 0;
    for (end = begin; end < places.size() && bytes < kBytesAtOnce; ++end) {
      const int64_t first = places[end].first * rows.record_bytes_;
      const int64_t low = first / sector * sector;
      const int64_t high = (first + rows.record_bytes_ + sector - 1) / sector * sector;
      if (transfers.empty() || low > transfers.back().offset + transfers.back().bytes + gap) {
        transfers.push_back({low, 0, nullptr});
      }
      Transfer& last = transfers.back();
      bytes += high - last.offset - last.bytes;
      last.bytes = high - last.offset;
      offsets.push_back(bytes - (high - first));
    }
    buffer = std::make_unique<SectorBuffer>(bytes);
    char* memory = buffer->data();
    for (Transfer& transfer : transfers) {
      transfer.memory = memory;
      memory += transfer.bytes;
    }
  }

  char* record(size_t i) const { return buffer->data() + offsets[i]; }

  size_t end;
  std::vector<Transfer> transfers;
  std::vector<int64_t> offsets;  // Of each record in the buffer.
  std::unique_ptr<SectorBuffer> buffer;
};

DiskRows::DiskRows(const std::string& folder, const std::string& name, int64_t records,
                   int64_t record_bytes, int64_t slots)
    : record_bytes_(record_bytes),
      run_words_(std::clamp<int64_t>(kRunBytes / record_bytes / 64, 1, records / 1024 + 1)),
      places_(((records + records / 4) / (64 * run_words_) + 1) * 64 * run_words_),
      file_(folder, name, places_ * record_bytes),
      entries_(slots),
      taken_(places_ / 64) {}

int64_t DiskRows::memory_bytes() const {
  const std::lock_guard<std::mutex> guard(mutex_);
  return entries_.bytes() + taken_.bytes();
}

void DiskRows::Grow(int64_t slots) {
  const std::lock_guard<std::mutex> guard(mutex_);
  entries_.Grow(slots);
}

// Each word is mixed with its position, so that no product waits for another.
uint32_t DiskRows::Checksum(const char* record) const {
  constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;
  uint64_t sum = 0, salt = kGolden, word = 0;
  int64_t at = 0;
  for (; at + 8 <= record_bytes_; at += 8, salt += kGolden) {
    std::memcpy(&word, record + at, 8);
    sum += Fold(word ^ salt, 0xbf58476d1ce4e5b9);
  }
  std::memcpy(&word, record + at, record_bytes_ - at);
  return Mix(sum + Mix(word));
}

const char* DiskRows::FindQueued(int64_t place) const {
  for (auto queued = queue_.rbegin(); queued != queue_.rend(); ++queued) {
    const Places& places = queued->places;
    const auto found = std::lower_bound(places.begin(), places.end(), Places::value_type(place, 0));
    if (found != places.end() && found->first == place) {
      return &queued->records[found->second * record_bytes_];
    }
  }
  return nullptr;
}

std::vector<DiskRows::Entry> DiskRows::Entries(Span<const int32_t> slots) const {
  std::vector<Entry> entries(slots.size);
  const std::lock_guard<std::mutex> guard(mutex_);
  for (int64_t i = 0; i < slots.size; ++i) entries[i] = entries_[slots[i]];
  return entries;
}

std::vector<int32_t> DiskRows::Sorted(const std::vector<int32_t>& slots) const {
  std::vector<int32_t> sorted = slots;
  const std::lock_guard<std::mutex> guard(mutex_);
  const auto stored = std::stable_partition(sorted.begin(), sorted.end(),
                                            [&](int32_t slot) { return !entries_[slot].exists(); });
  // A record's rank is the number of chosen places before its own.
  std::vector<uint64_t> chosen(places_ / 64);
  for (auto slot = stored; slot != sorted.end(); ++slot) {
    chosen[entries_[*slot].place() / 64] |= uint64_t{1} << entries_[*slot].place() % 64;
  }
  std::vector<int32_t> before(chosen.size());
  for (size_t word = 1; word < chosen.size(); ++word) {
    before[word] = before[word - 1] + __builtin_popcountll(chosen[word - 1]);
  }
  for (const int32_t slot : slots) {
    const int64_t place = entries_[slot].place();
    if (place < 0) continue;
    const uint64_t lower = chosen[place / 64] & ((uint64_t{1} << place % 64) - 1);
    stored[before[place / 64] + __builtin_popcountll(lower)] = slot;
  }
  return sorted;
}

std::vector<DiskRows::Entry> DiskRows::Read(Span<const int32_t> slots, char* records) const {
  std::vector<Entry> entries(slots.size);
  Places wanted;
  std::unique_lock<std::mutex> guard(mutex_);
  for (int64_t i = 0; i < slots.size; ++i) entries[i] = entries_[slots[i]];
  for (int64_t i = 0; i < slots.size; ++i) {
    if (!entries[i].exists()) continue;
    if (const char* queued = FindQueued(entries[i].place())) {
      std::memcpy(records + i * record_bytes_, queued, record_bytes_);
    } else {
      wanted.emplace_back(entries[i].place(), i);
    }
  }
  guard.unlock();

  std::sort(wanted.begin(), wanted.end());
  for (size_t begin = 0; begin < wanted.size();) {
    const Extents extents(*this, wanted, begin, kReadGap);
    file_.Read(extents.transfers);
    for (size_t n = 0; begin < extents.end; ++begin, ++n) {
      const int64_t i = wanted[begin].second;
      std::memcpy(records + i * record_bytes_, extents.record(n), record_bytes_);
      if (Checksum(extents.record(n)) == entries[i].checksum) continue;
      if (Entries({&slots[i], 1})[0] == entries[i]) {
        Fail(Code::kDataLoss, "its scratch file ", file_.path(), " is damaged: the row at byte ",
             entries[i].place() * record_bytes_,
             " is not the one that was written. Load a checkpoint");
      }
      entries[i] = {};
    }
  }
  return entries;
}

void DiskRows::Drop(int32_t slot) {
  const int64_t place = std::exchange(entries_[slot], {}).place();
  if (place < 0) return;
  taken_[place / 64] &= ~(uint64_t{1} << place % 64);
  --taken_count_;
}

void DiskRows::DropAll() {
  const std::lock_guard<std::mutex> writing(writing_), guard(mutex_);
  std::memset(entries_.data(), 0, entries_.bytes());
  std::memset(taken_.data(), 0, taken_.bytes());
  taken_count_ = hand_ = 0;
  queue_.clear();
  stuck_ = false;
}

// The next hole of the hand's run, or of the next run that has at least the mean share of holes.
int64_t DiskRows::TakePlace() {
  const int64_t words = places_ / 64;
  while (~taken_[hand_] == 0) {
    hand_ = (hand_ + 1) % words;
    for (; hand_ % run_words_ == 0; hand_ = (hand_ + run_words_) % words) {
      int64_t taken = 0;
      for (int64_t w = 0; w < run_words_; ++w) taken += __builtin_popcountll(taken_[hand_ + w]);
      if (taken * (words / run_words_) <= taken_count_) break;
    }
  }
  const int bit = __builtin_ctzll(~taken_[hand_]);
  taken_[hand_] |= uint64_t{1} << bit;
  ++taken_count_;
  return hand_ * 64 + bit;
}

void DiskRows::Put(Span<const int32_t> slots, Buffer<char> records, Span<const int32_t> dropped) {
  std::vector<uint32_t> checksums(slots.size);
  for (int64_t i = 0; i < slots.size; ++i) checksums[i] = Checksum(&records[i * record_bytes_]);

  const std::lock_guard<std::mutex> guard(mutex_);
  int64_t after = taken_count_ + slots.size;
  for (const int32_t slot : dropped) after -= entries_[slot].exists();
  for (const int32_t slot : slots) after -= entries_[slot].exists();
  if (after > places_) Fail(Code::kInternal, "its scratch file ", file_.path(), " is full");
  if (!slots.empty()) queue_.push_back({std::move(records), Places(slots.size)});
  for (const int32_t slot : dropped) Drop(slot);
  if (slots.empty()) return;
  for (const int32_t slot : slots) Drop(slot);
  Places& places = queue_.back().places;
  for (int64_t i = 0; i < slots.size; ++i) {
    places[i] = Places::value_type(TakePlace(), i);
    entries_[slots[i]] = {places[i].first + 1, checksums[i]};
  }
  std::sort(places.begin(), places.end());
}

void DiskRows::Write(const Queued& queued) const {
  for (size_t begin = 0; begin < queued.places.size();) {
    const Extents extents(*this, queued.places, begin, kWriteGap);
    file_.Read(extents.transfers);
    for (size_t n = 0; begin < extents.end; ++begin, ++n) {
      const char* const record = &queued.records[queued.places[begin].second * record_bytes_];
      std::memcpy(extents.record(n), record, record_bytes_);
    }
    file_.Write(extents.transfers);
  }
}

void DiskRows::Flush() {
  std::unique_lock<std::mutex> guard(mutex_);
  if (queue_.empty()) return;
  guard.unlock();
  const std::lock_guard<std::mutex> writing(writing_);
  guard.lock();
  for (size_t left = queue_.size(); left > 0; --left) {
    const Queued& oldest = queue_.front();  // Adding to a deque does not move it.
    guard.unlock();
    try {
      Write(oldest);
    } catch (const std::exception&) {
      guard.lock();
      stuck_ = true;
      throw;
    }
    guard.lock();
    queue_.pop_front();
    stuck_ = false;
  }
}

bool DiskRows::stuck() const {
  const std::lock_guard<std::mutex> guard(mutex_);
  return stuck_;
}

}  // namespace mxrec

// DiskRows: records by slot in a scratch file.
//
//   entries   ... | place, checksum | ...          by slot, in memory
//                    |
//                    v
//   file      | r . r r . . r r | r r r r r . r r | . . r . . r . . | ...    r: a record, .: a hole
//              \_____ run _____/                    ^ the hand
//
// A record that leaves makes a hole. Filling holes one by one would cost a small write each, so a
// hand sweeps the file for runs that have many: such a run is read, its holes are filled, and it is
// written back whole. No record ever moves, so nothing has to be compacted, and a reader of a run
// that is being written sees its own record either way. A quarter more places than records keeps
// enough holes about.
//
// Put only queues its records, and Flush writes them, so that no shard need be locked meanwhile. A
// queued record is read from the queue, and stays there if its write fails. What comes from the
// file must match the checksum in memory, so a damaged file gives an error and never a wrong row.
//
// Any threads may call it at once.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "core/base/buffer.h"
#include "core/base/memory.h"
#include "core/base/span.h"
#include "core/storage/scratch_file.h"

namespace mxrec {

class DiskRows {
 public:
  // Tells one version of a slot's record from another.
  struct Entry {
    uint32_t place_plus_one;  // 0 if the slot has no record.
    uint32_t checksum;

    bool exists() const { return place_plus_one != 0; }
    int64_t place() const { return int64_t{place_plus_one} - 1; }
    bool operator==(Entry other) const {
      return place_plus_one == other.place_plus_one && checksum == other.checksum;
    }
  };

  // With room for `records` at a time, of slots below `slots`.
  DiskRows(const std::string& folder, const std::string& name, int64_t records,
           int64_t record_bytes, int64_t slots);

  int64_t record_bytes() const { return record_bytes_; }
  int64_t memory_bytes() const;
  void Grow(int64_t slots);

  // Reads the records of those slots that have one, and gives their entries. A record that is
  // dropped or replaced meanwhile may be given as having none.
  std::vector<Entry> Read(Span<const int32_t> slots, char* records) const;
  std::vector<Entry> Entries(Span<const int32_t> slots) const;
  // The same slots, in the order in which they lie in the file. Those that do not, come first.
  std::vector<int32_t> Sorted(const std::vector<int32_t>& slots) const;

  // Drops the records of `dropped`, and then queues those of `slots`, which are distinct. If it
  // throws, nothing has changed.
  void Put(Span<const int32_t> slots, Buffer<char> records, Span<const int32_t> dropped = {});
  void DropAll();

  void Flush();
  // Whether the last Flush failed.
  bool stuck() const;

 private:
  struct Queued {
    Buffer<char> records;
    std::vector<std::pair<uint32_t, int32_t>> places;  // Rising, each with its record's number.
  };
  struct Extents;

  uint32_t Checksum(const char* record) const;
  const char* FindQueued(int64_t place) const;
  void Drop(int32_t slot);
  int64_t TakePlace();
  void Write(const Queued& queued) const;

  const int64_t record_bytes_;
  const int64_t run_words_;  // A run has 64 places for each.
  const int64_t places_;
  const ScratchFile file_;

  std::mutex writing_;        // One Flush at a time. It comes before the other.
  mutable std::mutex mutex_;  // Guards the rest, and is never held while the disk works.
  Array<Entry> entries_;
  Array<uint64_t> taken_;  // A bit for each place.
  int64_t taken_count_ = 0;
  int64_t hand_ = 0;  // A word of `taken_`.
  std::deque<Queued> queue_;
  bool stuck_ = false;
};

}  // namespace mxrec

// DeviceCache: which rows of a host's store are on a device at present, and in which frames.
//
// For a row that has a frame the device has the truth, and the host's copy is out of date. A frame
// belongs to a slot and its generation, so a row that is evicted, removed or loaded over loses its
// frame without being told.
//
// The graph reads and writes frames after the host has named them, in an order that the host does
// not control, or never if the run fails. So whoever is told of frames gets a Loan of them, and no
// frame changes hands while it is on loan. A loan ends when its last reference goes, which needs no
// lock. Rows change tiers only once the graph has said that it has moved them.
//
// Its shard's lock guards it, and Lend may be called by all who share that.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "core/base/memory.h"
#include "core/base/span.h"
#include "core/index/index.h"

namespace mxrec {

struct Loan {
  virtual ~Loan() = default;

  int64_t number = 0;
  std::vector<int32_t> frames;  // Negative ones are skipped.
  // Frames whose rows the borrower is taking down. One that another writes meanwhile is struck out.
  std::vector<int32_t> leaving;
};

enum class Use { kRead, kWrite };

class DeviceCache {
 public:
  DeviceCache(const Index& index, int64_t count);

  int64_t count() const { return count_; }
  int64_t host_bytes() const { return entries_.bytes() + slots_.bytes(); }

  // A slot's frame, or kAbsent.
  int32_t Of(int32_t slot) const {
    if (slot < 0 || slot >= reach_) return kAbsent;
    const Entry entry = entries_[slot];
    return entry.generation == index_.rows()[slot].generation ? entry.frame_plus_one - 1 : kAbsent;
  }
  std::vector<int32_t> Of(Span<const int32_t> slots) const;
  // A frame's slot, or kAbsent.
  int32_t SlotOf(int32_t frame) const {
    return frame >= 0 && Of(slots_[frame]) == frame ? slots_[frame] : kAbsent;
  }
  // For a slot with a frame: whether that has its optimizer's state too, or that is a new row's.
  bool HasState(int32_t slot) const { return entries_[slot].has_state; }

  // For an update, whose `loan` has the frames of its rows. Gives up to `wanted` free frames, which
  // join the loan, and lists as leaving what must go so that the next update finds as many.
  std::vector<int32_t> MakeRoom(int64_t wanted, Loan& loan);

  void Enter(int32_t slot, int32_t frame, bool has_state);
  void Leave(int32_t frame);
  void ForgetState();

  void Lend(const std::shared_ptr<Loan>& loan, Use use);
  // Throws if it has ended.
  std::shared_ptr<Loan> Find(int64_t number);

 private:
  struct Entry {
    int32_t frame_plus_one;
    uint32_t generation : 31;
    uint32_t has_state : 1;
  };

  std::vector<std::shared_ptr<Loan>> Loans();

  const Index& index_;
  const int64_t count_;
  int64_t reach_;
  Array<Entry> entries_;       // By slot.
  Array<int32_t> slots_;       // By frame: the slot that had it last.
  std::vector<int32_t> free_;  // Frames that were free when they were listed.
  int64_t hand_ = 0;

  std::mutex lending_;
  std::map<int64_t, std::weak_ptr<Loan>> loans_;
  int64_t loan_count_ = 0;
};

}  // namespace mxrec

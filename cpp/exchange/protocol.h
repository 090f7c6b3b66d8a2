// Matches this rank's exchanges with those of the other ranks, in whatever order they come.
//
// There is no coordinator and no round of negotiation. A rank that reaches an exchange sends every
// other rank an offer, and an exchange is met once it holds an offer from each. Small parts travel
// inside the offer, so exchanges that are ready together share one message per rank. Large parts
// go, once the exchange is met, straight from the sender's input to the receiver's output. A rank's
// own part is copied in place.
//
// Failure. The high bits of a serial number are an epoch. A rank whose step fails closes its epoch:
// it tells the others that it will offer nothing more in it, and numbers its exchanges afresh in
// the next. An exchange fails if, and only if, some rank has closed its epoch without offering it;
// that closes the epoch of the rank that waited, too. Since notices arrive in order, an exchange
// that is met on one rank is met on all, every rank raises the first rank's error, and all may go
// on afterwards. A rank that exits closes every epoch.
//
// An offer cannot be taken back. So a rank that is interrupted fails its callers and closes its
// epoch, but still plays its part in the exchanges that it has offered, and drops what they bring.
//
// A time-out or a fault of the transport breaks the protocol for good, on every rank that hears.
#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "exchange/exchange.h"
#include "exchange/post.h"
#include "exchange/transport.h"

namespace mxrec {

using Clock = std::chrono::steady_clock;

// Never blocks, and has no lock: one thread at a time may call it.
class Protocol {
 public:
  // The most of each column that travels inside an offer.
  static constexpr int64_t kEnclosedBytes = 16 << 10;

  struct Outcome {
    std::shared_ptr<Exchange> exchange;
    std::optional<Error> error;
  };

  struct Traffic {
    int64_t exchanges = 0;
    int64_t messages = 0;
    int64_t bytes = 0;
  };

  Protocol(std::unique_ptr<Transport> transport, int rank, int ranks);

  void set_timeout(double seconds) { timeout_secs_ = seconds; }

  void Offer(std::shared_ptr<Exchange> exchange);
  // A step has failed here, and will not reach its other exchanges.
  void Abandon(int64_t step, const Error& cause);
  // Fails every exchange that waits here, whatever the other ranks do. They are told if there was
  // one, or if they `expect_more` of this rank and no failure has told them since its last offer.
  void Interrupt(bool expect_more);
  // This rank will make no more exchanges.
  void Leave(const std::string& how);
  // Does what can be done now. Returns whether anything moved.
  bool Poll();
  std::vector<Outcome> TakeOutcomes() { return std::exchange(outcomes_, {}); }

  // Whether Poll() is still needed.
  bool busy() const { return !broken_ && (waiting_ > 0 || post_.busy()); }
  // Whether more than one exchange is open, on any rank, and none of them is moving data here.
  bool at_odds() const { return meetings_.size() > 1 && moving_ == 0; }
  bool broken() const { return broken_.has_value(); }
  bool all_left() const;
  Traffic traffic() const;

 private:
  struct Meeting {
    std::shared_ptr<Exchange> exchange;         // Null until this rank arrives.
    std::vector<std::optional<Notice>> offers;  // By rank, this one's included.
    int arrived = 0;
    bool met = false;
    bool interrupted = false;                // The exchange has finished, and only lends memory.
    std::vector<std::vector<char>> dropped;  // What arrives after that, by column.
    std::vector<Transport::Transfer> transfers;
    Clock::time_point since;
  };

  struct Closure {
    int64_t below = 0;
    std::optional<Error> cause;
  };

  void Announce(const std::shared_ptr<Exchange>& exchange);
  Meeting& Arrive(int rank, Notice offer);
  void Hear(int sender, Notice notice);
  // Returns whether the meeting is over.
  bool Advance(Meeting& meeting, Clock::time_point now);
  std::optional<Error> Disagreement(const Meeting& meeting) const;
  void StartTransfers(Meeting& meeting);
  std::string DescribeWait(const Meeting& meeting) const;
  void End(Meeting& meeting, const std::optional<Error>& cause);
  void Refuse(std::shared_ptr<Exchange> exchange, const Error& cause);
  void MarkFailed(int64_t step);
  bool HasFailed(int64_t step) const;
  void Close(int64_t below, const Error& cause);
  void Break(const Error& cause);
  void BreakForMemory();
  void TellAll(Notice::Kind kind, int64_t serial, const Error& cause);
  int64_t first_serial() const { return closures_[rank_].below; }

  const std::unique_ptr<Transport> transport_;
  const int rank_;
  const int ranks_;
  Post post_;
  double timeout_secs_ = 300;

  std::multimap<std::pair<int64_t, std::string>, Meeting> meetings_;  // By serial and name.
  int waiting_ = 0;                                                   // Meetings that we are in.
  int moving_ = 0;                                                    // Those that are met.
  std::unordered_map<std::string, int64_t> counts_;                   // By name, in this epoch.
  std::vector<Closure> closures_;                                     // By rank.
  int64_t closed_below_ = 0;                                          // The greatest of those.
  std::deque<int64_t> failed_steps_;
  std::optional<Error> broken_;
  int last_tag_ = 0;
  std::vector<Outcome> outcomes_;
  Traffic direct_;
};

}  // namespace mxrec

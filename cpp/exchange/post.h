// Notices: the small messages by which ranks tell each other what they are waiting in.
#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <string>
#include <vector>

#include "core/base/error.h"
#include "exchange/transport.h"

namespace mxrec {

struct Notice {
  enum class Kind : int64_t {
    kOffer,  // The sender has reached exchange `name` number `serial`.
    kClose,  // It will offer nothing more with a number below `serial`, because of `text`.
    kBreak,  // It has given up for good, because of `text`.
  };

  Kind kind = Kind::kOffer;
  int64_t serial = 0;
  std::string text;  // In an offer, the signature, the first time only.
  Code code = Code::kInternal;

  std::string name;
  uint64_t fingerprint = 0;
  std::vector<int64_t> entries;  // For the receiver, by column.
  int64_t tag = 0;  // Of the transfers that will bring them, or 0 if they are enclosed.
  std::string enclosed;
};

// Bundles all the notices for one rank into one message, and delivers notices in the order sent.
class Post {
 public:
  struct Delivery {
    int sender;
    Notice notice;
  };

  Post(Transport& transport, int rank, int ranks);

  void Add(int peer, const Notice& notice);
  // Sends what has been added.
  void Flush();
  std::vector<Delivery> Collect();

  // Whether a message is on its way in or out, and needs calls to Collect() to get there.
  bool busy() const { return !outgoing_.empty() || !incoming_.empty() || unsent_; }
  int64_t bundles_sent() const { return bundles_sent_; }
  int64_t bytes_sent() const { return bytes_sent_; }

 private:
  struct Bundle {
    std::vector<char> data;
    Transport::Transfer transfer;
  };

  Transport& transport_;
  const int64_t rank_;
  std::vector<std::vector<char>> drafts_;  // By rank.
  bool unsent_ = false;
  std::list<Bundle> outgoing_;
  std::deque<Bundle> incoming_;
  int64_t bundles_sent_ = 0;
  int64_t bytes_sent_ = 0;
};

}  // namespace mxrec

#include "exchange/protocol.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <numeric>

namespace mxrec {
namespace {

constexpr int64_t kEpoch = int64_t{1} << 40;
constexpr int64_t kForever = std::numeric_limits<int64_t>::max();
// More than can be running at once.
constexpr size_t kRememberedSteps = 256;
constexpr int kRanksNamed = 16;

// FNV-1a, because std::hash may differ between the builds on different hosts.
uint64_t Fingerprint(const Exchange& exchange) {
  uint64_t hash = 0xcbf29ce484222325;
  const auto mix = [&hash](uint64_t value) { hash = (hash ^ value) * 0x100000001b3; };
  for (const unsigned char byte : exchange.signature) mix(byte);
  for (const Column& column : exchange.columns) mix(column.entry_bytes);
  return hash;
}

// By column, so that the small parts of many tables take one message and wait for no meeting.
bool IsEnclosed(const Exchange& exchange, int rank) {
  return std::all_of(exchange.columns.begin(), exchange.columns.end(), [rank](const Column& each) {
    return each.parts[rank].entries * each.entry_bytes <= Protocol::kEnclosedBytes;
  });
}

template <class Start>
void InPieces(int64_t bytes, Start start) {
  for (int64_t at = 0; at < bytes; at += Transport::kMaxBytes) {
    start(at, std::min(bytes - at, Transport::kMaxBytes));
  }
}

}  // namespace

Protocol::Protocol(std::unique_ptr<Transport> transport, int rank, int ranks)
    : transport_(std::move(transport)),
      rank_(rank),
      ranks_(ranks),
      post_(*transport_, rank, ranks),
      closures_(ranks) {}

void Protocol::Offer(std::shared_ptr<Exchange> exchange) {
  if (broken_) return Refuse(std::move(exchange), *broken_);
  const bool continues = exchange->serial != Exchange::kNextSerial;
  if (HasFailed(exchange->step) || first_serial() == kForever ||
      (continues && exchange->serial < first_serial())) {
    return Refuse(std::move(exchange), *closures_[rank_].cause);
  }
  try {
    if (!continues) exchange->serial = first_serial() + counts_[exchange->name]++;
    Announce(exchange);
  } catch (const std::bad_alloc&) {
    BreakForMemory();
    Refuse(std::move(exchange), *broken_);
  }
}

// Sends each rank its offer, and joins the meeting.
void Protocol::Announce(const std::shared_ptr<Exchange>& exchange) {
  Notice offer;
  offer.serial = exchange->serial;
  offer.name = exchange->name;
  offer.fingerprint = Fingerprint(*exchange);
  if (offer.serial % kEpoch == 0) offer.text = exchange->signature;
  last_tag_ = last_tag_ % Transport::kMaxTag + 1;
  for (int distance = 1; distance <= ranks_; ++distance) {
    const int peer = (rank_ + distance) % ranks_;  // Ends with this rank.
    offer.tag = peer == rank_ || !IsEnclosed(*exchange, peer) ? last_tag_ : 0;
    offer.entries.clear();
    offer.enclosed.clear();
    for (const Column& column : exchange->columns) {
      const Column::Part& part = column.parts[peer];
      offer.entries.push_back(part.entries);
      if (offer.tag == 0) offer.enclosed.append(part.data, part.entries * column.entry_bytes);
    }
    if (peer != rank_) post_.Add(peer, offer);
  }
  Meeting& meeting = Arrive(rank_, std::move(offer));
  meeting.exchange = exchange;
  meeting.since = Clock::now();
  ++waiting_;
  ++direct_.exchanges;
}

void Protocol::Abandon(int64_t step, const Error& cause) {
  if (broken_ || HasFailed(step) || first_serial() == kForever) return;
  MarkFailed(step);
  Close(first_serial() + kEpoch, Error(cause.code(), Text("rank ", rank_, ": ", cause.what())));
}

void Protocol::Interrupt(bool expect_more) {
  if (broken_ || first_serial() == kForever) return;
  const Error cause(Code::kFailedPrecondition, Text("rank ", rank_, " was interrupted"));
  bool tell = expect_more && (first_serial() == 0 || !counts_.empty());
  for (auto& entry : meetings_) {
    Meeting& meeting = entry.second;
    if (!meeting.exchange || std::exchange(meeting.interrupted, true)) continue;
    tell = true;
    MarkFailed(meeting.exchange->step);
    Refuse(meeting.exchange, cause);
  }
  if (tell) Close(first_serial() + kEpoch, cause);
}

void Protocol::Leave(const std::string& how) {
  // Not kAborted, which a MonitoredSession would retry for ever.
  if (!broken_) Close(kForever, Error(Code::kFailedPrecondition, Text("rank ", rank_, " ", how)));
}

bool Protocol::Poll() {
  if (broken_) return false;
  const size_t outcomes = outcomes_.size();
  try {
    post_.Flush();
    std::vector<Post::Delivery> deliveries = post_.Collect();
    for (Post::Delivery& delivery : deliveries) Hear(delivery.sender, std::move(delivery.notice));
    const Clock::time_point now = Clock::now();
    for (auto at = meetings_.begin(); at != meetings_.end();) {
      at = Advance(at->second, now) ? meetings_.erase(at) : std::next(at);
    }
    post_.Flush();
    // Transfers advance only while they are polled, and give no sign until they are done.
    return !deliveries.empty() || outcomes_.size() > outcomes ||
           (moving_ > 0 && std::any_of(meetings_.begin(), meetings_.end(), [now](const auto& m) {
              return m.second.met && now - m.second.since < std::chrono::seconds(1);
            }));
  } catch (const Error& error) {
    Break(error);
  } catch (const std::bad_alloc&) {
    BreakForMemory();
  }
  return true;
}

bool Protocol::all_left() const {
  return std::all_of(closures_.begin(), closures_.end(),
                     [](const Closure& closure) { return closure.below == kForever; });
}

Protocol::Traffic Protocol::traffic() const {
  return {direct_.exchanges, direct_.messages + post_.bundles_sent(),
          direct_.bytes + post_.bytes_sent()};
}

Protocol::Meeting& Protocol::Arrive(int rank, Notice offer) {
  // An exchange may be continued twice under one name, and then they meet in order.
  const auto key = std::make_pair(offer.serial, offer.name);
  auto [at, end] = meetings_.equal_range(key);
  while (at != end && at->second.offers[rank]) ++at;
  if (at == end) {
    at = meetings_.emplace(key, Meeting());
    at->second.offers.resize(ranks_);
  }
  at->second.offers[rank] = std::move(offer);
  ++at->second.arrived;
  return at->second;
}

void Protocol::Hear(int sender, Notice notice) {
  switch (notice.kind) {
    case Notice::Kind::kOffer:
      Arrive(sender, std::move(notice));
      return;
    case Notice::Kind::kClose:
      // A rank that fails and then exits has told us why the first time.
      if (notice.serial != kForever || closures_[sender].below <= first_serial()) {
        closures_[sender].cause = Error(notice.code, notice.text);
      }
      closures_[sender].below = notice.serial;
      closed_below_ = std::max(closed_below_, notice.serial);
      return;
    case Notice::Kind::kBreak:
      throw Error(notice.code, notice.text);
  }
}

bool Protocol::Advance(Meeting& meeting, Clock::time_point now) {
  if (!meeting.exchange) {
    const auto offer = std::find_if(meeting.offers.begin(), meeting.offers.end(),
                                    [](const auto& offer) { return offer.has_value(); });
    return (*offer)->serial < first_serial();
  }
  const int64_t serial = meeting.exchange->serial;
  if (meeting.arrived < ranks_) {
    for (int rank = 0; serial < closed_below_ && rank < ranks_; ++rank) {
      if (meeting.offers[rank] || closures_[rank].below <= serial) continue;
      End(meeting, closures_[rank].cause);
      return true;
    }
  } else {
    if (!meeting.met) {
      if (const std::optional<Error> disagreement = Disagreement(meeting)) {
        End(meeting, disagreement);
        return true;
      }
      meeting.met = true;
      meeting.since = now;
      ++moving_;
      StartTransfers(meeting);
    }
    std::vector<Transport::Transfer>& transfers = meeting.transfers;
    while (!transfers.empty() && transport_->Done(transfers.back())) transfers.pop_back();
    if (transfers.empty()) {
      End(meeting, std::nullopt);
      return true;
    }
  }
  const std::chrono::duration<double> waited = now - meeting.since;
  if (!meeting.interrupted && waited.count() > timeout_secs_) {
    throw Error(Code::kDeadlineExceeded, DescribeWait(meeting));
  }
  return false;
}

std::optional<Error> Protocol::Disagreement(const Meeting& meeting) const {
  for (int rank = 0; rank < ranks_; ++rank) {
    const Notice& offer = *meeting.offers[rank];
    if (offer.fingerprint == meeting.offers[rank_]->fingerprint) continue;
    return Error(Code::kInvalidArgument,
                 Text("the ranks must agree, but rank ", rank_, " has {",
                      meeting.exchange->signature, "} and rank ", rank, " has ",
                      offer.text.empty() ? "something else" : "{" + offer.text + "}"));
  }
  return std::nullopt;
}

void Protocol::StartTransfers(Meeting& meeting) {
  Exchange& exchange = *meeting.exchange;
  const int tag = meeting.offers[rank_]->tag;
  std::vector<int64_t> entries(ranks_), unpacked(ranks_, 0);
  for (size_t index = 0; index < exchange.columns.size(); ++index) {
    const Column& column = exchange.columns[index];
    for (int distance = 1; distance < ranks_; ++distance) {
      const int peer = (rank_ + distance) % ranks_;
      if (IsEnclosed(exchange, peer)) continue;
      const Column::Part& part = column.parts[peer];
      InPieces(part.entries * column.entry_bytes, [&](int64_t at, int64_t bytes) {
        meeting.transfers.push_back(transport_->Send(part.data + at, bytes, peer, tag));
        ++direct_.messages;
        direct_.bytes += bytes;
      });
    }
    for (int rank = 0; rank < ranks_; ++rank) entries[rank] = meeting.offers[rank]->entries[index];
    if (meeting.interrupted) {
      const int64_t total = std::accumulate(entries.begin(), entries.end(), int64_t{0});
      meeting.dropped.emplace_back(total * column.entry_bytes);
    }
    char* to =
        meeting.interrupted ? meeting.dropped.back().data() : exchange.Allocate(index, entries);
    for (int rank = 0; rank < ranks_; ++rank) {
      const Notice& offer = *meeting.offers[rank];
      const int64_t bytes = entries[rank] * column.entry_bytes;
      if (bytes == 0) continue;
      if (rank == rank_) {
        std::memcpy(to, column.parts[rank].data, bytes);
      } else if (offer.tag == 0) {
        unpacked[rank] += offer.enclosed.copy(to, bytes, unpacked[rank]);
      } else {
        InPieces(bytes, [&](int64_t at, int64_t piece) {
          meeting.transfers.push_back(transport_->Receive(to + at, piece, rank, offer.tag));
        });
      }
      to += bytes;
    }
  }
}

std::string Protocol::DescribeWait(const Meeting& meeting) const {
  std::string text = Text("rank ", rank_, " gave up on <", meeting.exchange->name, "> after ",
                          timeout_secs_, " s (timeout_secs); ");
  if (meeting.met) return text + "every rank had reached it, but one stopped while data moved";
  text += "missing ranks:";
  const int missing = ranks_ - meeting.arrived;
  for (int rank = 0, named = 0; rank < ranks_ && named < kRanksNamed; ++rank) {
    if (meeting.offers[rank]) continue;
    text += Text(named++ > 0 ? ", " : " ", rank);
    const auto other = std::find_if(meetings_.begin(), meetings_.end(), [rank](const auto& entry) {
      return entry.second.offers[rank] && !entry.second.exchange;
    });
    if (other != meetings_.end()) text += Text(" (which is in <", other->first.second, ">)");
  }
  if (missing > kRanksNamed) text += Text(" and ", missing - kRanksNamed, " more");
  return text + ". Every rank must make the same calls";
}

void Protocol::End(Meeting& meeting, const std::optional<Error>& cause) {
  --waiting_;
  moving_ -= meeting.met;
  if (meeting.interrupted) return;
  if (!cause) return outcomes_.push_back({std::move(meeting.exchange), std::nullopt});
  MarkFailed(meeting.exchange->step);
  if (meeting.exchange->serial >= first_serial()) Close(first_serial() + kEpoch, *cause);
  Refuse(std::move(meeting.exchange), *cause);
}

void Protocol::Refuse(std::shared_ptr<Exchange> exchange, const Error& cause) {
  Error error(cause.code(), Text("<", exchange->name, "> failed: ", cause.what()));
  outcomes_.push_back({std::move(exchange), std::move(error)});
}

void Protocol::MarkFailed(int64_t step) {
  if (step == Exchange::kNoStep || HasFailed(step)) return;
  if (failed_steps_.size() == kRememberedSteps) failed_steps_.pop_front();
  failed_steps_.push_back(step);
}

bool Protocol::HasFailed(int64_t step) const {
  return std::find(failed_steps_.begin(), failed_steps_.end(), step) != failed_steps_.end();
}

void Protocol::Close(int64_t below, const Error& cause) {
  closures_[rank_] = {below, cause};
  counts_.clear();
  TellAll(Notice::Kind::kClose, below, cause);
}

void Protocol::Break(const Error& cause) {
  broken_ = cause;
  // The meetings keep their exchanges, and so the memory that transfers may still use.
  for (auto& [key, meeting] : meetings_) {
    if (meeting.exchange && !meeting.interrupted) Refuse(meeting.exchange, cause);
  }
  try {
    TellAll(Notice::Kind::kBreak, 0, cause);
    post_.Flush();
  } catch (const std::exception&) {
    // The others will time out, or be ended by the launcher.
  }
}

void Protocol::BreakForMemory() {
  Break(Error(Code::kResourceExhausted, Text("rank ", rank_, " is out of memory")));
}

void Protocol::TellAll(Notice::Kind kind, int64_t serial, const Error& cause) {
  Notice notice;
  notice.kind = kind;
  notice.serial = serial;
  notice.text = cause.what();
  notice.code = cause.code();
  for (int peer = 0; peer < ranks_; ++peer) {
    if (peer != rank_) post_.Add(peer, notice);
  }
}

}  // namespace mxrec

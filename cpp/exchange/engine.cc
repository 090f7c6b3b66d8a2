#include "exchange/engine.h"

#include <unistd.h>

#include <algorithm>

namespace mxrec {
namespace {

using namespace std::chrono_literals;

// Ranks in step are rarely further apart than this.
constexpr Clock::duration kSpin = 3ms;
// After that, naps grow with the wait, so they lengthen it by a sixteenth at most.
constexpr int kNapsPerWait = 16;
constexpr Clock::duration kLongestNap = 5ms;

std::atomic<Engine*> current_engine;

bool IsLarge(const Exchange& exchange) {
  const auto large = [](const Column& column) {
    return std::any_of(column.parts.begin(), column.parts.end(), [&](const Column::Part& part) {
      return part.entries * column.entry_bytes > Protocol::kEnclosedBytes;
    });
  };
  return std::any_of(exchange.columns.begin(), exchange.columns.end(), large);
}

}  // namespace

Engine::Engine(std::unique_ptr<Transport> transport, int rank, int ranks)
    : ranks_(ranks),
      process_(getpid()),
      protocol_(std::move(transport), rank, ranks),
      thread_([this] { Progress(); }) {}

Engine::~Engine() {
  {
    const std::lock_guard lock(queue_mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

Engine* Engine::Current() { return current_engine; }

void Engine::Install(std::unique_ptr<Engine> engine) { current_engine = engine.release(); }

void Engine::SetTimeout(double seconds) {
  const std::lock_guard lock(protocol_mutex_);
  protocol_.set_timeout(seconds);
}

Protocol::Traffic Engine::traffic() {
  const std::lock_guard lock(protocol_mutex_);
  return protocol_.traffic();
}

void Engine::Start(std::shared_ptr<Exchange> exchange) {
  if (getpid() != process_) {
    Fail(Code::kFailedPrecondition, "<", exchange->name, "> cannot run in a forked process");
  }
  const bool large = IsLarge(*exchange);
  auto offer = [exchange = std::move(exchange)](Protocol& protocol) mutable {
    protocol.Offer(std::move(exchange));
  };
  if (Submit(std::move(offer), large)) Drive();
}

void Engine::Abandon(int64_t step, const Error& cause) {
  if (getpid() != process_) return;
  // Copies of an Error share their text, by a count that ThreadSanitizer cannot see.
  const auto abandon = [step, code = cause.code(), text = std::string(cause.what())](
                           Protocol& protocol) { protocol.Abandon(step, Error(code, text)); };
  Submit(abandon, false);
}

void Engine::Interrupt(bool expect_more) {
  if (getpid() != process_) return;
  Submit([expect_more](Protocol& protocol) { protocol.Interrupt(expect_more); }, false);
}

void Engine::Leave(const std::string& how) {
  Submit([how](Protocol& protocol) { protocol.Leave(how); }, false);
}

Engine::Parting Engine::Parted() {
  Poll();
  const std::lock_guard lock(protocol_mutex_);
  if (protocol_.broken()) return Parting::kBroken;
  parted_ = parted_ || (protocol_.all_left() && !protocol_.busy());
  return parted_ ? Parting::kDone : Parting::kWaiting;
}

bool Engine::Submit(Task task, bool may_drive) {
  {
    const std::lock_guard lock(queue_mutex_);
    queue_.push_back(std::move(task));
    if (driven_) return false;  // The driver takes it, or passes it on.
    if (may_drive && !wanted_ && !polling_) return driven_ = true;
    wanted_ = true;
  }
  wake_.notify_one();
  return false;
}

Engine::Round Engine::Poll() {
  Round round;
  std::vector<Protocol::Outcome> outcomes;
  {
    const std::lock_guard lock(protocol_mutex_);
    std::vector<Task> tasks;
    {
      const std::lock_guard queue_lock(queue_mutex_);
      tasks.swap(queue_);
    }
    for (Task& task : tasks) task(protocol_);
    round.moved = (!parted_ && protocol_.Poll()) || !tasks.empty();
    round.busy = protocol_.busy();
    round.at_odds = protocol_.at_odds();
    outcomes = protocol_.TakeOutcomes();
  }
  for (const Protocol::Outcome& outcome : outcomes) outcome.exchange->Finish(outcome.error);
  return round;
}

void Engine::Drive() {
  // If other exchanges are open, this thread may be the one that TensorFlow needs to reach them.
  const Clock::time_point end = Clock::now() + kSpin;
  Round round = Poll();
  while (round.busy && !round.at_odds && Clock::now() < end) {
    std::this_thread::yield();
    round = Poll();
  }
  {
    const std::lock_guard lock(queue_mutex_);
    driven_ = false;
    if (!round.busy && queue_.empty()) return;
    wanted_ = true;
  }
  wake_.notify_one();
}

void Engine::Progress() {
  const auto called = [this] { return wanted_ || stopping_; };
  Clock::time_point last_move;
  std::unique_lock lock(queue_mutex_);
  while (!stopping_) {
    if (!polling_) wake_.wait(lock, called);
    if (std::exchange(wanted_, false)) last_move = Clock::now();
    polling_ = true;
    lock.unlock();
    const Round round = Poll();
    if (round.moved) last_move = Clock::now();
    const Clock::duration quiet = Clock::now() - last_move;
    if (round.busy) std::this_thread::yield();
    lock.lock();
    polling_ = round.busy;
    if (polling_ && quiet > kSpin) {
      wake_.wait_for(lock, std::min(quiet / kNapsPerWait, kLongestNap), called);
    }
  }
}

}  // namespace mxrec

// Runs the protocol for all the threads of a process.
//
// Callers leave their exchanges in a queue. Whichever thread holds `protocol_mutex_` empties it, so
// exchanges that arrive together are offered together. That is usually the progress thread, which
// sleeps until there is work, spins while an answer is likely to come soon, and then naps. A large
// exchange on its own gains nothing from company, so its caller drives it and saves two wake-ups.
//
// Locks: `protocol_mutex_` before `queue_mutex_`. Exchanges finish with neither held.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "exchange/protocol.h"

namespace mxrec {

class Engine {
 public:
  Engine(std::unique_ptr<Transport> transport, int rank, int ranks);
  ~Engine();

  // The engine that the ops use, or null. It lasts as long as the process, as MPI does.
  static Engine* Current();
  static void Install(std::unique_ptr<Engine> engine);

  int ranks() const { return ranks_; }
  void SetTimeout(double seconds);
  Protocol::Traffic traffic();

  // Returns within milliseconds, whatever the other ranks do. The exchange may finish before that.
  void Start(std::shared_ptr<Exchange> exchange);
  // Tells the other ranks that a step has failed here, so that they raise the same error.
  void Abandon(int64_t step, const Error& cause);
  // Fails the exchanges that have been started and still wait. See Protocol::Interrupt.
  void Interrupt(bool expect_more);

  // Parting: tell the others, and then call Parted() until it has an answer.
  enum class Parting { kWaiting, kDone, kBroken };
  void Leave(const std::string& how);
  // Once it says kDone, the transport is never used again.
  Parting Parted();

 private:
  using Task = std::function<void(Protocol&)>;

  struct Round {
    bool moved;
    bool busy;
    bool at_odds;
  };

  // Queues a task, and returns whether the caller is now the one who drives.
  bool Submit(Task task, bool may_drive);
  Round Poll();
  void Drive();
  void Progress();

  const int ranks_;
  const pid_t process_;

  std::mutex protocol_mutex_;
  Protocol protocol_;
  bool parted_ = false;

  std::mutex queue_mutex_;
  std::condition_variable wake_;
  std::vector<Task> queue_;
  bool wanted_ = false;   // The progress thread has been asked to poll.
  bool polling_ = false;  // It is polling.
  bool driven_ = false;   // A caller is.
  std::atomic<bool> stopping_ = false;

  std::thread thread_;
};

}  // namespace mxrec

// The two kinds of lock in the core.
#pragma once

#include <pthread.h>

#include <condition_variable>
#include <cstdint>
#include <mutex>

namespace mxrec {

// A readers-writer lock that serves in order of arrival, so that neither evaluation nor training
// can starve the other or a save. Unlike std::shared_mutex, any thread may release it.
class FairLock {
 public:
  void lock() { Enter(-1); }
  void lock_shared() { Enter(1); }
  void unlock() { Leave(-1); }
  void unlock_shared() { Leave(1); }

 private:
  void Enter(int64_t weight) {
    std::unique_lock<std::mutex> guard(mutex_);
    const uint64_t turn = arrivals_++;
    changed_.wait(guard, [&] { return served_ == turn && (weight > 0 ? held_ >= 0 : held_ == 0); });
    held_ += weight;
    ++served_;
    changed_.notify_all();
  }

  void Leave(int64_t weight) {
    const std::lock_guard<std::mutex> guard(mutex_);
    held_ -= weight;
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  uint64_t arrivals_ = 0;
  uint64_t served_ = 0;
  int64_t held_ = 0;  // The number of readers, or -1 for a writer.
};

// Locks the process-wide instance of T. A fork never finds it half changed, and it is never
// destroyed, since TensorFlow's threads may outlive static destructors.
template <class T>
class Global {
 public:
  Global() : guard_(state().mutex) {}
  T& operator*() const { return state().value; }
  T* operator->() const { return &state().value; }

 private:
  struct State {
    State() {
      const auto unlock = [] { state().mutex.unlock(); };
      pthread_atfork([] { state().mutex.lock(); }, unlock, unlock);
    }
    std::mutex mutex;
    T value;
  };

  static State& state() {
    static State& state = *new State;
    return state;
  }

  std::lock_guard<std::mutex> guard_;
};

}  // namespace mxrec

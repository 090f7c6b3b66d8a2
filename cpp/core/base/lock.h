// The two kinds of lock in the core.
#pragma once

#include <pthread.h>

#include <condition_variable>
#include <cstdint>
#include <mutex>

#include "core/base/threads.h"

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
    const auto may_enter = [&] {
      return served_ == turn && (weight > 0 ? held_ >= 0 : held_ == 0);
    };
    if (!may_enter()) {
      const WaitScope waiting;
      changed_.wait(guard, may_enter);
    }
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

// Locks one of the process-wide instances of T. A fork never finds it half changed, and it is never
// destroyed, since TensorFlow's threads may outlive static destructors.
template <class T, int kInstances = 1>
class Global {
 public:
  explicit Global(int which = 0) : instance_(all().instances[which]), guard_(instance_.mutex) {}
  T& operator*() const { return instance_.value; }
  T* operator->() const { return &instance_.value; }

 private:
  struct alignas(64) Instance {
    std::mutex mutex;
    T value;
  };

  struct All {
    All() {
      const auto lock = [] {
        for (Instance& instance : all().instances) instance.mutex.lock();
      };
      const auto unlock = [] {
        for (Instance& instance : all().instances) instance.mutex.unlock();
      };
      pthread_atfork(lock, unlock, unlock);
    }
    Instance instances[kInstances];
  };

  static All& all() {
    static All& all = *new All;
    return all;
  }

  Instance& instance_;
  std::lock_guard<std::mutex> guard_;
};

}  // namespace mxrec

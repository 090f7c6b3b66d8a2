#include "core/base/threads.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "core/base/cpu.h"

namespace mxrec {
namespace {

// A worker stays awake this long, and yields its core meanwhile. That bridges the gaps between the
// ops of a step and between steps, which matters most where a hypervisor must wake an idle core.
constexpr int64_t kAwakeNanoseconds = 1'000'000;

std::atomic<int> thread_limit{1};
thread_local int kernel_depth = 0, task_depth = 0;

std::atomic<int> profile_cores{0};
std::atomic<int64_t> kernel_nanoseconds{0}, region_nanoseconds{0};
std::atomic<int64_t> longest_nanoseconds{0}, least_nanoseconds{0};
thread_local bool in_timed_task = false;

int64_t Nanoseconds() {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::nanoseconds>(now).count();
}

// Linux often wakes a thread on its waker's core, above all in a virtual machine, where it does not
// count a halted core as idle. The two would then take turns for longer than a step lasts.
void LeaveCore(int core) {
  cpu_set_t allowed;
  if (core < 0 || sched_getcpu() != core || sched_getaffinity(0, sizeof(allowed), &allowed) != 0) {
    return;
  }
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof(others), &others) == 0) {
    sched_setaffinity(0, sizeof(allowed), &allowed);
  }
}

struct Job {
  int64_t tasks;
  void (*run)(const void*, int64_t);
  const void* body;
  std::atomic<int64_t> next{0};
  std::atomic<int> workers{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error = nullptr;

  bool HasTasks() const { return next.load(std::memory_order_relaxed) < tasks; }

  void Work() {
    const FlushDenormals flush;
    ++task_depth;
    for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) {
      try {
        run(body, task);
      } catch (const std::exception&) {
        if (!failed.exchange(true)) error = std::current_exception();
      }
    }
    --task_depth;
  }
};

class Workers {
 public:
  // They are never destroyed: workers may outlive static destructors, and after a fork the
  // parent's may be locked by a thread that no longer exists.
  static Workers& Get() {
    static Workers* workers = [] {
      pthread_atfork(nullptr, nullptr, [] { workers = new Workers; });
      return new Workers;
    }();
    return *workers;
  }

  void Run(Job& job) {
    if (Post(job)) std::this_thread::yield();  // Lets a worker that woke on this core leave it.
    job.Work();
    {
      const std::lock_guard<std::mutex> guard(mutex_);
      jobs_.erase(std::find(jobs_.begin(), jobs_.end(), &job));
    }
    while (job.workers.load(std::memory_order_acquire) > 0) std::this_thread::yield();
  }

  std::atomic<int> kernels{0};

 private:
  // Returns whether a worker may be waiting for this core.
  bool Post(Job& job) {
    const std::lock_guard<std::mutex> guard(mutex_);
    const int core = sched_getcpu();
    const bool moved = std::exchange(caller_core_, core) != core;
    const int wanted = static_cast<int>(std::min<int64_t>(job.tasks, thread_limit) - 1);
    while (workers_ < wanted && StartWorker()) ++workers_;
    jobs_.push_back(&job);
    posts_.fetch_add(1, std::memory_order_relaxed);
    for (int awake = workers_ - sleepers_; awake < std::min(wanted, workers_); ++awake) {
      posted_.notify_one();
    }
    return moved || workers_ - sleepers_ < wanted;
  }

  // If the system refuses a thread, the others take its tasks, with the same result.
  bool StartWorker() {
    try {
      std::thread([this] { Serve(); }).detach();
      return true;
    } catch (const std::system_error&) {
      return false;
    }
  }

  Job* FindJob() const {
    for (Job* job : jobs_) {
      if (job->HasTasks() && job->workers.load() + 1 < thread_limit) return job;
    }
    return nullptr;
  }

  void Serve() {
    sigset_t interrupts;  // Ctrl-C must reach Python's main thread.
    sigemptyset(&interrupts);
    for (const int signal : {SIGINT, SIGTERM, SIGALRM, SIGCHLD}) sigaddset(&interrupts, signal);
    pthread_sigmask(SIG_BLOCK, &interrupts, nullptr);

    std::unique_lock<std::mutex> guard(mutex_);
    for (;;) {
      const uint64_t seen = posts_.load(std::memory_order_relaxed);
      const auto news = [&] { return posts_.load(std::memory_order_relaxed) != seen; };
      Job* job = FindJob();
      const bool alone = jobs_.size() <= 1;
      const int caller_core = caller_core_;
      if (job != nullptr) job->workers.fetch_add(1);
      guard.unlock();
      if (job != nullptr) {
        LeaveCore(caller_core);
        job->Work();
        job->workers.fetch_sub(1, std::memory_order_release);
      }
      const bool idle = job == nullptr || alone;
      const int64_t deadline = Nanoseconds() + kAwakeNanoseconds;
      while (idle && !news() && Nanoseconds() < deadline) std::this_thread::yield();
      while (!guard.try_lock()) std::this_thread::yield();
      if (idle) {
        ++sleepers_;
        posted_.wait(guard, news);
        --sleepers_;
      }
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::vector<Job*> jobs_;
  std::atomic<uint64_t> posts_{0};
  int workers_ = 0;
  int sleepers_ = 0;
  int caller_core_ = -1;
};

void Run(Job& job, bool parallel) {
  if (parallel && std::max(BusyKernels(), 1) < thread_limit) {
    Workers::Get().Run(job);
  } else {
    job.Work();
  }
  if (job.error) std::rethrow_exception(job.error);
}

// A region inside a task counts as that task's time.
void RunTimed(const Job& job, int cores) {
  std::vector<int64_t> times(job.tasks);
  const auto time = [&](int64_t task) {
    struct Inside {
      Inside() { in_timed_task = true; }
      ~Inside() { in_timed_task = false; }
    } inside;
    const int64_t start = Nanoseconds();
    job.run(job.body, task);
    times[task] = Nanoseconds() - start;
  };
  const auto run = [](const void* body, int64_t task) {
    (*static_cast<decltype(&time)>(body))(task);
  };
  Job timed{job.tasks, run, &time};
  const int64_t start = Nanoseconds();
  Run(timed, true);
  const int64_t work = Nanoseconds() - start;
  const int64_t longest = *std::max_element(times.begin(), times.end());
  region_nanoseconds += work;
  longest_nanoseconds += longest;
  least_nanoseconds += std::max(longest, work / cores);
}

}  // namespace

void SetThreads(int threads) { thread_limit = std::max(threads, 1); }

int Threads() { return thread_limit; }

int Cores() { return std::max<int>(thread_limit, profile_cores); }

KernelScope::KernelScope() : start_(0) {
  if (kernel_depth++ > 0) return;
  ++Workers::Get().kernels;
  if (profile_cores > 0) start_ = Nanoseconds();
}

KernelScope::~KernelScope() {
  if (--kernel_depth == 0) --Workers::Get().kernels;
  if (start_ != 0) kernel_nanoseconds += Nanoseconds() - start_;
}

WaitScope::WaitScope() { Workers::Get().kernels -= kernel_depth > 0; }

WaitScope::~WaitScope() { Workers::Get().kernels += kernel_depth > 0; }

int BusyKernels() { return Workers::Get().kernels; }

void ProfileFor(int cores) { profile_cores = cores; }

Profile ProfileTotals() {
  return {kernel_nanoseconds * 1e-9, region_nanoseconds * 1e-9, longest_nanoseconds * 1e-9,
          least_nanoseconds * 1e-9};
}

void RunTasks(int64_t tasks, int64_t ids, void (*run)(const void*, int64_t), const void* body) {
  Job job{tasks, run, body};
  const bool parallel = tasks > 1 && ids >= (task_depth > 0 ? kParallelIds : kLeastParallelIds);
  const int cores = profile_cores;
  if (parallel && cores > 0 && !in_timed_task) return RunTimed(job, cores);
  Run(job, parallel);
}

}  // namespace mxrec

// The kernels' threads. TensorFlow's C API offers none.
//
// Callers work on their own tasks, and idle workers join them. Workers sleep soon after the work
// ends, and a forked child starts new ones.
#pragma once

#include <algorithm>
#include <cstdint>

namespace mxrec {

// Work on fewer ids than the first is not worth waking a thread for. Within a task, whose siblings
// keep threads busy, that takes the second.
inline constexpr int64_t kLeastParallelIds = 2048, kParallelIds = 8192;

// The most threads that run one kernel, its caller included.
void SetThreads(int threads);
int Threads();
// The cores for which to cut work into tasks: those threads, or those of a profile.
int Cores();

// Marks the calling thread as being in a kernel. While as many kernels run as there are threads,
// each stays on the thread that TensorFlow gave it.
class KernelScope {
 public:
  KernelScope();
  ~KernelScope();
  KernelScope(const KernelScope&) = delete;

 private:
  int64_t start_;
};

// Marks the calling thread as waiting. If it is in a kernel, its core is free for the others.
class WaitScope {
 public:
  WaitScope();
  ~WaitScope();
  WaitScope(const WaitScope&) = delete;
};

// How many threads are in a kernel and not waiting.
int BusyKernels();

// Where the kernels' time has gone, in seconds. A region is one ParallelFor that may use workers.
// The totals grow only while a profile is on, and are meant to be taken on one thread.
struct Profile {
  double kernels;
  double regions;        // The rest of the kernels' time is serial.
  double longest_tasks;  // Of each region. With the serial time, they are the longest chain.
  double least_regions;  // What the regions must take on the profile's cores, if not more.
};

// Times every task from now on, for a machine of that many cores. 0 ends it.
void ProfileFor(int cores);
Profile ProfileTotals();

void RunTasks(int64_t tasks, int64_t ids, void (*run)(const void*, int64_t), const void* body);

// Calls body(task) for each task in [0, tasks), in any order, on several threads if `ids` is large
// enough, and rethrows the first exception. Denormals are zero inside, as on TensorFlow's threads.
template <class Body>
void ParallelFor(int64_t tasks, int64_t ids, const Body& body) {
  const auto run = [](const void* body, int64_t task) { (*static_cast<const Body*>(body))(task); };
  RunTasks(tasks, ids, run, &body);
}

// Calls body(begin, end) on ranges of [0, size), each at most `length` long.
template <class Body>
void ParallelRanges(int64_t size, int64_t length, int64_t ids, const Body& body) {
  ParallelFor((size + length - 1) / length, ids,
              [&](int64_t task) { body(task * length, std::min(size, (task + 1) * length)); });
}

}  // namespace mxrec

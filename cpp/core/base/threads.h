// The kernels' threads. TensorFlow's C API offers none.
//
// Callers work on their own tasks, and idle workers join them. Workers sleep soon after the work
// ends, and a forked child starts new ones.
#pragma once

#include <algorithm>
#include <cstdint>

namespace mxrec {

// Work on fewer ids than this is not worth waking a thread for.
inline constexpr int64_t kParallelIds = 8192;

// The most threads that run one kernel, its caller included.
void SetThreads(int threads);
int Threads();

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

// Totals since the process began, from which benchmarks take the serial fraction.
struct PoolSeconds {
  double in_kernels;
  double in_parallel_regions;
};
PoolSeconds MeasuredSeconds();

void RunTasks(int64_t tasks, bool parallel, void (*run)(const void*, int64_t), const void* body);

// Calls body(task) for each task in [0, tasks), in any order, on several threads if `ids` is large
// enough, and rethrows the first exception. Denormals are zero inside, as on TensorFlow's threads.
template <class Body>
void ParallelFor(int64_t tasks, int64_t ids, const Body& body) {
  const auto run = [](const void* body, int64_t task) { (*static_cast<const Body*>(body))(task); };
  RunTasks(tasks, ids >= kParallelIds, run, &body);
}

// Calls body(begin, end) on pieces of [0, size), each at most `piece` long.
template <class Body>
void ParallelRanges(int64_t size, int64_t piece, int64_t ids, const Body& body) {
  ParallelFor((size + piece - 1) / piece, ids,
              [&](int64_t task) { body(task * piece, std::min(size, (task + 1) * piece)); });
}

}  // namespace mxrec

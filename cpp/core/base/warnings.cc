#include "core/base/warnings.h"

#include <pthread.h>

#include <chrono>
#include <cstdio>
#include <thread>

namespace mxrec {
namespace {

std::atomic<WarningSink> current_sink{nullptr};
std::atomic<int> calls{0};
[[maybe_unused]] const int kForgetCallsInChild =
    pthread_atfork(nullptr, nullptr, [] { calls = 0; });

}  // namespace

void SetWarningSink(WarningSink sink) {
  current_sink = sink;
  while (calls > 0) std::this_thread::yield();
}

void Warn(const std::string& message) {
  ++calls;
  if (const WarningSink sink = current_sink) {
    sink(message);
  } else {
    std::fprintf(stderr, "mxrec: %s\n", message.c_str());
  }
  --calls;
}

bool RateLimit::Allows() {
  const auto since = std::chrono::steady_clock::now().time_since_epoch();
  const int64_t now = std::chrono::duration_cast<std::chrono::seconds>(since).count();
  int64_t until = quiet_until_;
  return now >= until && quiet_until_.compare_exchange_strong(until, now + 60);
}

}  // namespace mxrec

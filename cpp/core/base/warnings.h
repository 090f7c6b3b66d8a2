// Warnings from kernels, on their way to Python's logger.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>

namespace mxrec {

using WarningSink = void (*)(const std::string& message);

// Returns once no call to the old sink is under way. Without a sink, warnings go to stderr.
void SetWarningSink(WarningSink sink);

// The sink may wait for Python's interpreter lock, so hold no lock of a table.
void Warn(const std::string& message);

// Lets a warning through at most once a minute.
class RateLimit {
 public:
  bool Allows();

 private:
  std::atomic<int64_t> quiet_until_{INT64_MIN};
};

// Lets one caller through.
class Once {
 public:
  bool spent() const { return spent_.load(std::memory_order_relaxed); }
  bool Spend() { return !spent() && !spent_.exchange(true); }

 private:
  std::atomic<bool> spent_{false};
};

}  // namespace mxrec

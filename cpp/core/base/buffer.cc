#include "core/base/buffer.h"

#include <atomic>
#include <chrono>
#include <vector>

#include "core/base/error.h"
#include "core/base/lock.h"
#include "core/base/memory.h"

namespace mxrec {
namespace {

constexpr int kThreadCaches = 48;  // Further threads share them in turn.
constexpr int64_t kSmallBytes = 1 << 20;
constexpr int64_t kMostSharedBytes = 256 << 20, kMostThreadBytes = 8 << 20;
constexpr size_t kMostCachedBuffers = 1024;
// One that has waited this long is of a size that the steps no longer have.
constexpr std::chrono::milliseconds kLongestWait(500);

using Clock = std::chrono::steady_clock;

struct Cache {
  struct Entry {
    void* data;
    int64_t bytes;
    Clock::time_point released;
  };
  std::vector<Entry> entries;  // Oldest first.
  int64_t bytes = 0;

  void Shrink(int64_t most_bytes, size_t most_buffers) {
    auto kept = entries.begin();
    for (; kept != entries.end(); ++kept) {
      const bool fits = bytes <= most_bytes && size_t(entries.end() - kept) <= most_buffers;
      if (fits && entries.back().released - kept->released < kLongestWait) break;
      FreeBlock(kept->data, kept->bytes);
      bytes -= kept->bytes;
    }
    entries.erase(entries.begin(), kept);
  }
};

using Caches = Global<Cache, 1 + kThreadCaches>;

// Four sizes to each power of two, so that batches of similar size share buffers.
int64_t SizeClass(int64_t bytes) {
  if (bytes <= 4096) return 4096;
  const int64_t unit = int64_t{1} << (61 - __builtin_clzll(bytes));
  return (bytes + unit - 1) / unit * unit;
}

}  // namespace

int CacheFor(int64_t bytes) {
  static std::atomic<unsigned> threads{0};
  thread_local const int own = 1 + threads++ % kThreadCaches;
  return bytes <= kSmallBytes ? own : kSharedCache;
}

void* AcquireBuffer(int64_t bytes, int which) {
  if (bytes < 0 || bytes > int64_t{1} << 48) {
    Fail(Code::kResourceExhausted, "a batch cannot have a buffer of ", bytes, " bytes");
  }
  bytes = SizeClass(bytes);
  {
    const Caches cache(which);
    for (size_t i = cache->entries.size(); i-- > 0;) {
      const Cache::Entry entry = cache->entries[i];
      if (entry.bytes != bytes) continue;
      cache->entries.erase(cache->entries.begin() + i);
      cache->bytes -= bytes;
      return entry.data;
    }
  }
  RequireMemory(bytes, "a batch's buffer");
  return AllocateBlock(bytes);
}

void ReleaseBuffer(void* data, int64_t bytes, int which) {
  bytes = SizeClass(bytes);
  if (bytes > kMostSharedBytes) return FreeBlock(data, bytes);
  const Caches cache(which);
  cache->entries.push_back({data, bytes, Clock::now()});
  cache->bytes += bytes;
  cache->Shrink(which == kSharedCache ? kMostSharedBytes : kMostThreadBytes, kMostCachedBuffers);
}

void TrimBuffers() {
  for (int which = 0; which <= kThreadCaches; ++which) Caches(which)->Shrink(0, 0);
}

}  // namespace mxrec

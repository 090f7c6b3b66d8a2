#include "core/base/buffer.h"

#include <vector>

#include "core/base/error.h"
#include "core/base/lock.h"
#include "core/base/memory.h"

namespace mxrec {
namespace {

constexpr int64_t kMostCachedBytes = 256 << 20;
constexpr size_t kMostCachedBuffers = 1024;

struct Cache {
  struct Entry {
    void* data;
    int64_t bytes;
  };
  std::vector<Entry> entries;  // Oldest first.
  int64_t bytes = 0;

  void Shrink(int64_t most_bytes, size_t most_buffers) {
    auto kept = entries.begin();
    for (; bytes > most_bytes || size_t(entries.end() - kept) > most_buffers; ++kept) {
      FreeBlock(kept->data, kept->bytes);
      bytes -= kept->bytes;
    }
    entries.erase(entries.begin(), kept);
  }
};

// Four sizes to each power of two, so that batches of similar size share buffers.
int64_t SizeClass(int64_t bytes) {
  if (bytes <= 4096) return 4096;
  const int64_t unit = int64_t{1} << (61 - __builtin_clzll(bytes));
  return (bytes + unit - 1) / unit * unit;
}

}  // namespace

void* AcquireBuffer(int64_t bytes) {
  if (bytes < 0 || bytes > int64_t{1} << 48) {
    Fail(Code::kResourceExhausted, "a batch cannot have a buffer of ", bytes, " bytes");
  }
  bytes = SizeClass(bytes);
  {
    const Global<Cache> cache;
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

void ReleaseBuffer(void* data, int64_t bytes) {
  bytes = SizeClass(bytes);
  if (bytes > kMostCachedBytes) return FreeBlock(data, bytes);
  const Global<Cache> cache;
  cache->entries.push_back({data, bytes});
  cache->bytes += bytes;
  cache->Shrink(kMostCachedBytes, kMostCachedBuffers);
}

void TrimBuffers() { Global<Cache>()->Shrink(0, 0); }

}  // namespace mxrec

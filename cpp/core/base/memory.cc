#include "core/base/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>

#include "core/base/error.h"
#include "core/base/limits.h"
#include "core/base/threads.h"

namespace mxrec {
namespace {

constexpr int64_t kHugePage = 2 << 20;
// Asking the system takes longer than allocating less than this.
constexpr int64_t kCheckedBytes = 32 << 20;
// What a table must leave for the rest of the program.
constexpr int64_t kHeadroom = 128 << 20;
// Other ranks may be reserving too, so what is left is checked again after each stretch.
constexpr int64_t kStretch = 128 << 20;

std::atomic<int64_t> reserved{0};

int64_t RoundUp(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

}  // namespace

void RequireMemory(int64_t bytes, const std::string& what) {
  if (bytes < kCheckedBytes) return;
  const int64_t free = std::max<int64_t>(FreeBytes() - kHeadroom, 0);
  if (bytes > free) {
    Fail(Code::kResourceExhausted, what, " needs ", bytes, " bytes, but only ", free, " are free");
  }
}

void* AllocateBlock(int64_t bytes) {
  if (bytes < kHugePage) {
    void* block;  // GCC 7.3 has no std::aligned_alloc.
    if (posix_memalign(&block, kCacheLine, RoundUp(std::max<int64_t>(bytes, 1), kCacheLine)) != 0) {
      Fail(Code::kResourceExhausted, "the system refused ", bytes, " bytes");
    }
    return block;
  }
  const int64_t length = RoundUp(bytes, sysconf(_SC_PAGESIZE));
  void* mapped =
      mmap(nullptr, length + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) Fail(Code::kResourceExhausted, "the system refused ", bytes, " bytes");
  const int64_t lead = -reinterpret_cast<uintptr_t>(mapped) % kHugePage;
  char* block = static_cast<char*>(mapped) + lead;
  if (lead > 0) munmap(mapped, lead);
  munmap(block + length, kHugePage - lead);
#ifdef MADV_HUGEPAGE
  madvise(block, length, MADV_HUGEPAGE);
#endif
  return block;
}

void FreeBlock(void* block, int64_t bytes) {
  if (bytes < kHugePage) {
    std::free(block);
  } else {
    munmap(block, bytes);
  }
}

int64_t ReservedBytes() { return reserved; }

void Unreserve::operator()(void* block) const {
  FreeBlock(block, bytes);
  reserved -= bytes;
}

std::unique_ptr<void, Unreserve> Reserve(int64_t bytes) {
  std::unique_ptr<void, Unreserve> block(AllocateBlock(bytes), {bytes});
  reserved += bytes;
  char* data = static_cast<char*>(block.get());
  if (bytes < kHugePage) {
    std::memset(data, 0, bytes);
    return block;
  }
  for (int64_t done = 0; done < bytes; done += kStretch) {
    RequireMemory(bytes - done, "the rest of an array");
    ParallelRanges(std::min(kStretch, bytes - done), kHugePage, bytes,
                   [&](int64_t at, int64_t end) {
                     for (; at < end; at += 4096) data[done + at] = 0;
                   });
  }
  return block;
}

}  // namespace mxrec

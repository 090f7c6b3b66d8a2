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

void RequireFree(int64_t bytes, const std::string& what) {
  const int64_t free = std::max<int64_t>(FreeBytes() - kHeadroom, 0);
  if (bytes > free) {
    Fail(Code::kResourceExhausted, what, " needs ", bytes, " bytes, but only ", free, " are free");
  }
}

void Touch(char* data, int64_t bytes) {
  for (int64_t done = 0; done < bytes; done += kStretch) {
    RequireMemory(bytes - done, "the rest of an array");
    ParallelRanges(std::min(kStretch, bytes - done), kHugePage, bytes,
                   [&](int64_t at, int64_t end) {
                     for (; at < end; at += 4096) data[done + at] = 0;
                   });
  }
}

}  // namespace

void RequireMemory(int64_t bytes, const std::string& what) {
  if (bytes >= kCheckedBytes) RequireFree(bytes, what);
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

Reserved Reserve(int64_t bytes) {
  Reserved block(AllocateBlock(bytes), {bytes});
  reserved += bytes;
  if (bytes < kHugePage) {
    std::memset(block.get(), 0, bytes);
  } else {
    Touch(static_cast<char*>(block.get()), bytes);
  }
  return block;
}

void Extend(Reserved& block, int64_t bytes) {
  const int64_t held = block.get_deleter().bytes;
  if (bytes <= held) return;
  if (held < kHugePage) {
    Reserved larger = Reserve(bytes);
    std::memcpy(larger.get(), block.get(), held);
    block = std::move(larger);
    return;
  }
  bytes = RoundUp(bytes, kHugePage);     // Linux then keeps it on huge pages when it moves.
  RequireFree(bytes - held, "growing");  // However little, since small steps add up.
  void* const moved = mremap(block.get(), held, bytes, MREMAP_MAYMOVE);
  if (moved == MAP_FAILED) {
    Fail(Code::kResourceExhausted, "the system refused ", bytes - held, " more bytes");
  }
  block.release();
  block = Reserved(moved, {held});
  try {
    Touch(static_cast<char*>(moved) + held, bytes - held);
  } catch (const Error&) {
    mremap(moved, bytes, held, 0);
    throw;
  }
  block.get_deleter().bytes = bytes;
  reserved += bytes - held;
}

}  // namespace mxrec

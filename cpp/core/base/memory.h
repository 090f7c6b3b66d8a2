// Memory that is really there.
//
// Linux hands out more address space than it has and kills the process when the pages are touched.
// So large blocks are checked against what the machine and the cgroup have left, and a table's are
// touched at once: it is refused at the start, not killed a week later.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

namespace mxrec {

inline constexpr int64_t kCacheLine = 64;

// Throws kResourceExhausted, naming `what` and the bytes, unless that many are free.
void RequireMemory(int64_t bytes, const std::string& what);

// Aligned to a cache line, and on huge pages if large. Throws kResourceExhausted.
void* AllocateBlock(int64_t bytes);
void FreeBlock(void* block, int64_t bytes);

// The bytes that all Arrays hold.
int64_t ReservedBytes();

struct Unreserve {
  int64_t bytes = 0;
  void operator()(void* block) const;
};
using Reserved = std::unique_ptr<void, Unreserve>;
Reserved Reserve(int64_t bytes);
void Extend(Reserved& block, int64_t bytes);

// A zeroed array, all of it resident.
template <class T>
class Array {
 public:
  explicit Array(int64_t size = 0) : block_(Reserve(size * sizeof(T))) {}

  T* data() const { return static_cast<T*>(block_.get()); }
  T& operator[](int64_t i) const { return data()[i]; }
  int64_t bytes() const { return block_.get_deleter().bytes; }

  // Adds zeros until it has this size. It may move, but a large one is not copied. Throws
  // kResourceExhausted, and then holds what it held.
  void Grow(int64_t size) { Extend(block_, size * sizeof(T)); }

 private:
  Reserved block_;
};

// An array that is not initialized, and whose pages are taken only as they are written.
template <class T>
class LazyArray {
 public:
  explicit LazyArray(int64_t size)
      : block_(AllocateBlock(size * sizeof(T)), {size * int64_t{sizeof(T)}}) {}

  T& operator[](int64_t i) const { return static_cast<T*>(block_.get())[i]; }

 private:
  struct Free {
    int64_t bytes;
    void operator()(void* block) const { FreeBlock(block, bytes); }
  };
  std::unique_ptr<void, Free> block_;
};

}  // namespace mxrec

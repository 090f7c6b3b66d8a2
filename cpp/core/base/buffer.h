// Recycled memory for scratch space and outputs.
//
// Fresh pages fault, which costs more than a whole lookup, and malloc returns large blocks to the
// system at once. So freed buffers wait for the next step, in a cache that is bounded in size and
// in age. Large ones, of which a kernel takes few, share a cache. The small ones that every task
// takes come from a cache of the thread's, so that threads do not queue for them.
#pragma once

#include <cstdint>
#include <memory>

namespace mxrec {

inline constexpr int kSharedCache = 0;

// The cache from which this thread takes scratch space of that size.
int CacheFor(int64_t bytes);

// Aligned to a cache line and not initialized. Throws kResourceExhausted.
void* AcquireBuffer(int64_t bytes, int cache = kSharedCache);
void ReleaseBuffer(void* data, int64_t bytes, int cache = kSharedCache);

// Returns the cached buffers to the system.
void TrimBuffers();

template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t size)
      : Buffer(Release{size * int64_t{sizeof(T)}, CacheFor(size * sizeof(T))}) {}

  T* data() const { return data_.get(); }
  T& operator[](int64_t i) const { return data_.get()[i]; }

 private:
  struct Release {
    int64_t bytes;
    int cache;
    void operator()(T* data) const { ReleaseBuffer(data, bytes, cache); }
  };

  explicit Buffer(Release release)
      : data_(static_cast<T*>(AcquireBuffer(release.bytes, release.cache)), release) {}

  std::unique_ptr<T, Release> data_;
};

}  // namespace mxrec

// Recycled memory for scratch space and outputs.
//
// Fresh pages fault, which costs more than a whole lookup, and malloc returns large blocks to the
// system at once. So freed buffers wait in a bounded cache for the next step.
#pragma once

#include <cstdint>
#include <memory>

namespace mxrec {

// Aligned to a cache line and not initialized. Throws kResourceExhausted.
void* AcquireBuffer(int64_t bytes);
void ReleaseBuffer(void* data, int64_t bytes);

// Returns the cached buffers to the system.
void TrimBuffers();

template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t size)
      : data_(static_cast<T*>(AcquireBuffer(size * sizeof(T))), {size * int64_t{sizeof(T)}}) {}

  T* data() const { return data_.get(); }
  T& operator[](int64_t i) const { return data_.get()[i]; }

 private:
  struct Release {
    int64_t bytes;
    void operator()(T* data) const { ReleaseBuffer(data, bytes); }
  };
  std::unique_ptr<T, Release> data_;
};

}  // namespace mxrec

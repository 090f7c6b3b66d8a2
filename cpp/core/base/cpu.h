// The little that is machine-specific but needs no dispatch: every CPU of its family has it.
#pragma once

#include <cstdint>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace mxrec {

// Bit i is set where bytes[i] == byte, for 16 aligned bytes.
inline uint32_t MatchBytes(const uint8_t* bytes, uint8_t byte) {
#ifdef __SSE2__
  const __m128i all = _mm_load_si128(reinterpret_cast<const __m128i*>(bytes));
  return _mm_movemask_epi8(_mm_cmpeq_epi8(all, _mm_set1_epi8(static_cast<char>(byte))));
#else
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  constexpr uint64_t kLowBits = 0x7f7f7f7f7f7f7f7f;
  uint32_t matches = 0;
  for (int half = 0; half < 2; ++half) {
    uint64_t word;
    __builtin_memcpy(&word, bytes + 8 * half, 8);
    word ^= uint64_t{0x0101010101010101} * byte;
    const uint64_t zeros = ~(((word & kLowBits) + kLowBits) | word | kLowBits) >> 7;
    matches |= static_cast<uint32_t>((zeros * 0x0102040810204080) >> 56) << (8 * half);
  }
  return matches;
#endif
}

// Most processors can have more misses under way in the second-level cache than in the first. AMD's
// have enough in the first.
#ifdef __x86_64__
inline const bool kPrefetchesNearest = (__builtin_cpu_init(), __builtin_cpu_is("amd"));
#else
inline constexpr bool kPrefetchesNearest = false;
#endif

// Starts to load a line that will soon be read. Unless it is inlined early, GCC finds that it has
// no effect and drops the call.
inline __attribute__((always_inline)) void Prefetch(const void* address) {
  if (kPrefetchesNearest) {
    __builtin_prefetch(address, 0, 3);
  } else {
    __builtin_prefetch(address, 0, 2);
  }
}

// The same for an element of a short-lived array. It may lie past the array's end.
template <class T>
void PrefetchElement(const T* array, int64_t at) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(array) + at * sizeof(T)));
}

// Treats denormal floats as zero in its scope. They are slow, and a result must not depend on
// whether one of TensorFlow's threads, which flush them, or one of ours computed it.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(Mode()) {
    if (~saved_ & kFlush) SetMode(saved_ | kFlush);
  }
  ~FlushDenormals() {
    if (~saved_ & kFlush) SetMode(saved_);
  }
  FlushDenormals(const FlushDenormals&) = delete;

 private:
#if defined(__SSE2__)
  static constexpr uint64_t kFlush = 0x8040;
  static uint64_t Mode() { return _mm_getcsr(); }
  static void SetMode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;
  static uint64_t Mode() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void SetMode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static constexpr uint64_t kFlush = 0;
  static uint64_t Mode() { return 0; }
  static void SetMode(uint64_t) {}
#endif

  uint64_t saved_;
};

}  // namespace mxrec

// Hashing of ids.
#pragma once

#include <cstdint>
#include <string>

namespace mxrec {

// A bijection in which every bit of `value` moves every bit of the result (SplitMix64's), so ids
// that share their low or high bits spread like random ones.
inline uint64_t Mix(uint64_t value) {
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
}

// A cheaper one, for a small table that lasts one task: the two halves of one product, folded.
inline uint64_t QuickMix(uint64_t value) {
  const unsigned __int128 product =
      static_cast<unsigned __int128>(value ^ (value >> 32)) * 0x9e3779b97f4a7c15;
  return static_cast<uint64_t>(product >> 64) ^ (static_cast<uint64_t>(product) >> 32);
}

// Maps a hash to [0, size) by its high bits, keeping the order of hashes.
inline int64_t Scale(uint64_t hash, int64_t size) {
  return static_cast<int64_t>((static_cast<unsigned __int128>(hash) * uint64_t(size)) >> 64);
}

inline uint64_t MixText(uint64_t seed, const std::string& text) {
  uint64_t hash = Mix(seed + 0x9e3779b97f4a7c15);
  for (const unsigned char byte : text) hash = Mix(hash + byte);
  return hash;
}

}  // namespace mxrec

// What a full table does with new ids. To add a policy, list it here and in Python's ON_FULL.
#pragma once

#include <cstdint>
#include <string>

#include "core/base/error.h"

namespace mxrec {

struct Policy {
  const char* name;
  // If set, rows are replaced, those of the lowest score first. `recency` is greater for a row that
  // was read later, and `count` is that of its id's occurrences.
  uint64_t (*score)(uint32_t recency, uint32_t count) = nullptr;
  bool refuses = false;  // Whether a lookup that needs more rows than are free fails.
};

inline uint64_t ByRecency(uint32_t recency, uint32_t count) {
  return uint64_t{recency} << 32 | count;
}
inline uint64_t ByCount(uint32_t recency, uint32_t count) {
  return uint64_t{count} << 32 | recency;
}

inline constexpr Policy kPolicies[] = {
    {"default"},
    {"lru", ByRecency},
    {"lfu", ByCount},
    {"error", nullptr, true},
};

inline Policy FindPolicy(const std::string& name) {
  for (const Policy& policy : kPolicies) {
    if (name == policy.name) return policy;
  }
  Fail(Code::kInvalidArgument, "on_full names no policy");
}

}  // namespace mxrec

// The live shards by handle. The ops and the Python bindings both find them here.
#pragma once

#include <cstdint>
#include <memory>
#include <unordered_map>

#include "core/base/buffer.h"
#include "core/base/error.h"
#include "core/base/lock.h"
#include "core/table/shard.h"

namespace mxrec {

// A handle is a shard's serial number.
template <class T>
class Registry {
 public:
  // Throws if the handle is taken.
  static int64_t Add(const std::shared_ptr<T>& shard) {
    Require(Map()->emplace(shard->serial(), shard).second, "its handle has an owner already");
    return shard->serial();
  }

  // The shard is freed once the calls that are using it return.
  static void Drop(int64_t handle) {
    const auto dropped = Map()->extract(handle);  // Freed outside the registry's lock.
    TrimBuffers();
  }

  // Throws kFailedPrecondition if there is none of this type.
  static std::shared_ptr<T> Find(int64_t handle) {
    const Map shards;
    const auto found = shards->find(handle);
    auto shard = found == shards->end() ? nullptr : std::dynamic_pointer_cast<T>(found->second);
    if (!shard) {
      Fail(Code::kFailedPrecondition, "no table has the handle ", handle,
           ": it was freed with its session, or belongs to another process or back end");
    }
    return shard;
  }

 private:
  using Map = Global<std::unordered_map<int64_t, std::shared_ptr<Shard>>>;
};

inline std::shared_ptr<Shard> FindShard(int64_t handle) { return Registry<Shard>::Find(handle); }

// Runs `body`, and names the table in any Error that it throws.
template <class Body>
auto AboutTable(const std::string& name, const Body& body) {
  try {
    return body();
  } catch (const Error& error) {
    throw Error(error.code(), About(name) + error.what());
  }
}

}  // namespace mxrec

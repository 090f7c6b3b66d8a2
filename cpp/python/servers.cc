// What a parameter server needs besides the ops on its shards: the check that comes before each of
// those, and the op that passes a request to mxrec/sharding/servers/service.py.
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>
#include <unordered_map>

#include "core/base/lock.h"
#include "core/table/registry.h"
#include "ops/lists.h"
#include "python/bindings.h"

namespace py = pybind11;

namespace mxrec {
namespace {

// See `Stage` in service.py.
enum Stage : int64_t { kOpen, kStarting, kUnloaded, kLoading };

struct Access {
  int64_t chief;  // The client that has last initialized or loaded the shard.
  int64_t stage;
  std::weak_ptr<Shard> shard;

  bool Admits(int64_t client) const {
    return stage == kOpen || (stage != kLoading && client == chief);
  }
};

using Accesses = Global<std::unordered_map<int64_t, Access>>;

// What a client takes a shard to be.
struct ShardForm {
  int64_t dim, shard, shards;
};

// Whether the client may use the shard now. It takes no lock of the shard, which a load may hold.
bool Admit(int64_t handle, const ShardForm& form, int64_t client, bool opens) {
  std::shared_ptr<Shard> shard;  // Freed outside the lock.
  const Accesses accesses;
  const auto found = accesses->find(handle);
  if (found == accesses->end() || !found->second.Admits(client)) return false;
  shard = found->second.shard.lock();
  if (!shard) return false;
  const ShardOptions& options = shard->options();
  const InitialValues& own = options.initial_values;
  if (options.dim != form.dim || own.shard != form.shard || own.shards != form.shards) {
    Fail(Code::kFailedPrecondition, About(options.name), "the chief has made it with dimension ",
         options.dim, " on ", own.shards, " parameter servers, but this task has dimension ",
         form.dim, " on ", form.shards, "; give all tasks the same model and the same cluster");
  }
  if (opens) found->second.stage = kOpen;
  return true;
}

// It fails with kAborted, on which a monitored session waits for the chief and then goes on.
void RequireAccess(Context& context) {
  const int64_t client = context.Scalar<int64_t>(1, "client");
  const bool opens = context.Scalar<int64_t>(2, "opens");
  Inputs inputs(context, 3);
  for (const ShardForm& form : FormsInput<ShardForm>(context)) {
    if (!Admit(context.Scalar<int64_t>(inputs.Next(), "a table's handle"), form, client, opens)) {
      Fail(Code::kAborted, "the chief is initializing or loading the tables of parameter server ",
           form.shard, "; try again once it has, as tf.train.MonitoredTrainingSession does");
    }
  }
  inputs.RequireEnd();
}

void HasAccess(Context& context) {
  const ShardForm& form = FormsInput<ShardForm>(context)[0];
  const int64_t client = context.Scalar<int64_t>(1, "client");
  const int64_t handle = context.Scalar<int64_t>(2, "a table's handle");
  *context.Output<int64_t>(0, {}) = Admit(handle, form, client, false);
}

void CallShard(Context& context) {
  const int64_t handle = context.Scalar<int64_t>(0, "a table's handle");
  const Span<const uint8_t> request = context.Input<uint8_t>(1);
  const py::gil_scoped_acquire acquire;
  try {
    const py::bytes copy(reinterpret_cast<const char*>(request.data), request.size);
    const py::object answer = py::module_::import("mxrec.sharding.servers.service").attr("answer");
    const auto [code, reply] = answer(handle, copy).cast<std::pair<int, std::string>>();
    if (code != 0) Fail(static_cast<Code>(code), reply);
    std::copy(reply.begin(), reply.end(),
              context.Output<uint8_t>(0, {static_cast<int64_t>(reply.size())}));
  } catch (const py::error_already_set& error) {
    Fail(Code::kInternal, error.what());
  }
}

void Bind(py::module_& module) {
  module.def("access", [](int64_t handle) -> std::optional<std::pair<int64_t, int64_t>> {
    const Accesses accesses;
    const auto found = accesses->find(handle);
    if (found == accesses->end()) return std::nullopt;
    return std::pair(found->second.chief, found->second.stage);
  });
  module.def("set_access", [](int64_t handle, int64_t chief, int64_t stage) {
    const std::shared_ptr<Shard> shard = FindShard(handle);
    (*Accesses())[handle] = {chief, stage, shard};
  });
  module.def("has_shard", [](int64_t handle) {
    try {
      return FindShard(handle) != nullptr;
    } catch (const Error&) {
      return false;
    }
  });
  // The shard's variable still has the handle, but its memory is needed for the next shard.
  module.def(
      "retire",
      [](int64_t handle) {
        Accesses()->erase(handle);
        Registry<Shard>::Drop(handle);
      },
      py::call_guard<py::gil_scoped_release>());
}

[[maybe_unused]] const bool kRegistered[] = {
    RegisterOp({"MxrecRequireAccess",
                {"forms: int64", "client: int64", "opens: int64", "handles: N * int64"},
                {},
                {"N: int >= 1"}},
               Kernel<RequireAccess>),
    RegisterOp(
        {"MxrecHasAccess", {"forms: int64", "client: int64", "handle: int64"}, {"has: int64"}},
        Kernel<HasAccess>),
    RegisterOp({"MxrecCallShard", {"handle: int64", "request: uint8"}, {"reply: uint8"}},
               Kernel<CallShard>)};
[[maybe_unused]] const bool kBound = AddBindings(Bind);

}  // namespace
}  // namespace mxrec

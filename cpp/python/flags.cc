// Flags that Python raises and a graph reads. They let an op depend on what was built after it,
// without a call into Python in every run: see mxrec/table/turns.py.
#include <unordered_set>

#include "core/base/lock.h"
#include "ops/kernel.h"
#include "python/bindings.h"

namespace mxrec {
namespace {

using Raised = Global<std::unordered_set<int64_t>>;

void ReadFlag(Context& context) {
  const int64_t flag = context.Scalar<int64_t>(0, "a flag's number");
  *context.Output<int64_t>(0, {1}) = Raised()->count(flag);
}

void Bind(pybind11::module_& module) {
  module.def("raise_flag", [](int64_t flag) { Raised()->insert(flag); });
}

[[maybe_unused]] const bool kRegistered =
    RegisterOp({"MxrecReadFlag", {"flag: int64"}, {"raised: int64"}}, Kernel<ReadFlag>);
[[maybe_unused]] const bool kBound = AddBindings(Bind);

}  // namespace
}  // namespace mxrec

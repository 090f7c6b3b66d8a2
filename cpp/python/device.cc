// What a snapshot or restore needs of a DeviceShard, for mxrec/backends/device/contents.py.
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include "core/base/error.h"
#include "core/table/device_shard.h"
#include "core/table/registry.h"
#include "core/table/snapshot.h"
#include "python/bindings.h"

namespace py = pybind11;

namespace mxrec {
namespace {

using Slots = py::array_t<int32_t, py::array::c_style>;

// Throws unless `held` still has the lock.
std::shared_ptr<DeviceShard> DeviceShardOf(const HeldShard& held) {
  return Registry<DeviceShard>::Find(held.shard().serial());
}

Span<const int32_t> Checked(const HeldShard& held, const Slots& slots) {
  const Span<const int32_t> view(slots.data(), slots.size());
  for (const int32_t slot : view) {
    Require(slot >= 0 && slot < held.options().index.capacity, "there is no slot ", slot);
  }
  return view;
}

py::tuple Layout(const Snapshot& snapshot) {
  const StateLayout layout = DeviceShardOf(snapshot)->layout();
  return py::make_tuple(layout.rule, py::tuple(py::cast(layout.first)));
}

// Gives the three arrays of a Located, and where each row's state is.
py::tuple Locate(const Snapshot& snapshot, const Slots& wanted) {
  const auto shard = DeviceShardOf(snapshot);
  const Span<const int32_t> view = Checked(snapshot, wanted);
  Slots slots(view.size), places(view.size), state_slots(view.size);
  py::array_t<float> extras;
  shard->Locate(view, [&](int64_t, int64_t unwritten) {
    extras = py::array_t<float>({kFixedExtras + unwritten, snapshot.options().dim});
    return Located{slots.mutable_data(), places.mutable_data(), extras.mutable_data()};
  });
  std::transform(view.begin(), view.end(), state_slots.mutable_data(),
                 [&](int32_t slot) { return shard->StateSlot(slot); });
  return py::make_tuple(slots, places, extras, state_slots);
}

void Bind(py::module_& module) {
  module.def("device_layout", Layout);
  module.def("device_locate", Locate);
  module.def("device_use_layout",
             [](const Restore& restore, const std::string& rule, const std::vector<float>& first) {
               DeviceShardOf(restore)->layout() = {rule, first};
             });
  module.def("device_mark_written", [](const Restore& restore, const Slots& slots) {
    const auto shard = DeviceShardOf(restore);
    for (const int32_t slot : Checked(restore, slots)) shard->MarkWritten(slot);
  });
}

[[maybe_unused]] const bool kBound = AddBindings(Bind);

}  // namespace
}  // namespace mxrec

// Starts and ends the exchange engine, and gathers bytes outside any graph.
#include <pybind11/stl.h>
#include <unistd.h>

#include <cstdio>
#include <future>
#include <thread>

#include "exchange/engine.h"
#include "ops/collective.h"
#include "python/bindings.h"

namespace mxrec {
namespace {

namespace py = pybind11;
using namespace std::chrono_literals;

class BytesExchange final : public Exchange {
 public:
  BytesExchange(std::string label, std::string data, int ranks) : sent_(std::move(data)) {
    name = std::move(label);
    const Column::Part whole{sent_.data(), static_cast<int64_t>(sent_.size())};
    columns.push_back({1, std::vector(ranks, whole)});
  }

  char* Allocate(int, const std::vector<int64_t>& entries) override {
    sizes_ = entries;
    int64_t bytes = 0;
    for (const int64_t size : sizes_) bytes += size;
    received_.resize(bytes);
    return received_.data();
  }

  void Finish(const std::optional<Error>& error) noexcept override { outcome_.set_value(error); }

  std::future<std::optional<Error>> outcome() { return outcome_.get_future(); }

  py::list Received() const {
    py::list parts;
    const char* at = received_.data();
    for (const int64_t size : sizes_) parts.append(py::bytes(std::exchange(at, at + size), size));
    return parts;
  }

 private:
  const std::string sent_;
  std::string received_;
  std::vector<int64_t> sizes_;
  std::promise<std::optional<Error>> outcome_;
};

py::list Gather(Engine& engine, std::string name, std::string data) {
  const auto exchange =
      std::make_shared<BytesExchange>(std::move(name), std::move(data), engine.ranks());
  auto outcome = exchange->outcome();
  {
    const py::gil_scoped_release unlocked;
    engine.Start(exchange);
    while (outcome.wait_for(100ms) != std::future_status::ready) {
      const py::gil_scoped_acquire locked;
      if (PyErr_CheckSignals() == 0) continue;
      engine.Interrupt(false);
      throw py::error_already_set();
    }
  }
  // Ctrl-C may have reached another rank first, and then counts for more than that rank's news.
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  if (const std::optional<Error> error = outcome.get()) throw *error;
  return exchange->Received();
}

// Calls `function`, and ends the process if that takes too long. MPI_Init waits for every rank,
// cannot be interrupted and holds Python's lock, so nothing gentler can stop it.
py::object CallOrExit(const py::function& function, double seconds, const std::string& message) {
  std::promise<void> running;  // However the call ends, this dies and wakes the thread.
  std::thread([ended = running.get_future(), seconds, message] {
    if (ended.wait_for(std::chrono::duration<double>(seconds)) == std::future_status::ready) return;
    std::fprintf(stderr, "%s\n", message.c_str());
    _exit(1);
  }).detach();
  return function();
}

Engine* StartEngine(int rank, int ranks, std::string library, int handle_bytes,
                    uint64_t communicator, uint64_t byte_type, int any_source) {
  const MpiAbi abi{std::move(library), handle_bytes, communicator, byte_type, any_source};
  Engine::Install(std::make_unique<Engine>(MakeMpiTransport(abi), rank, ranks));
  return Engine::Current();
}

const bool kBound = AddBindings([](py::module_& module) {
  const py::call_guard<py::gil_scoped_release> unlocked;
  py::enum_<Engine::Parting>(module, "Parting")
      .value("WAITING", Engine::Parting::kWaiting)
      .value("DONE", Engine::Parting::kDone)
      .value("BROKEN", Engine::Parting::kBroken);
  py::class_<Protocol::Traffic>(module, "Traffic")
      .def_readonly("exchanges", &Protocol::Traffic::exchanges)
      .def_readonly("bytes", &Protocol::Traffic::bytes);
  py::class_<Engine>(module, "Engine")
      .def("set_timeout", &Engine::SetTimeout, unlocked)
      .def("traffic", &Engine::traffic, unlocked)
      .def("gather", &Gather)
      .def("interrupt", &Engine::Interrupt, py::arg("expect_more"))
      .def("leave", &Engine::Leave, unlocked)
      .def("parted", &Engine::Parted, unlocked);
  module.def("start_engine", &StartEngine, py::return_value_policy::reference, py::arg("rank"),
             py::arg("ranks"), py::arg("library"), py::arg("handle_bytes"), py::arg("communicator"),
             py::arg("byte_type"), py::arg("any_source"));
  module.def("call_or_exit", &CallOrExit);
  module.def("exchanges_are_async", &ExchangesAreAsync);
});

}  // namespace
}  // namespace mxrec

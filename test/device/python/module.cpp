// What torch_sim.py can't get from `torch.accelerator`.

#include <ATen/Context.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include "device/backend.h"
#include "device/device.h"

namespace sim = fsdp::sim;

PYBIND11_MODULE(_torch_sim, module) {
  module.def("current_device",
             [] { return c10::impl::VirtualGuardImpl(sim::kType).getDevice().index(); });
  module.def("device_count", [] { return c10::impl::VirtualGuardImpl(sim::kType).deviceCount(); });
  module.def("default_generator",
             [](c10::Device device) { return at::globalContext().defaultGenerator(device); });
  module.def("set_capturing", sim::set_capturing);
  module.def("take_faults", sim::take_faults);
  module.def(
      "create_backend",
      [](const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
         std::chrono::milliseconds timeout) {
        return sim::create_backend({.store = store, .rank = rank, .size = size, .timeout = timeout},
                                   std::nullopt);
      },
      pybind11::call_guard<pybind11::gil_scoped_release>());
}

#include <fmt/ranges.h>
#include <fsdp/ranks.h>
#include <fsdp/world.h>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <algorithm>
#include <numeric>

#include "compat/autograd.h"
#include "compat/backends.h"
#include "python/bindings.h"
#include "runtime/meeting.h"
#include "support/fail.h"

namespace fsdp::python {
namespace {

// Further groups come from the group's store. `new_group` would need the ranks outside them too.
InitOptions options_on(c10d::ProcessGroup& group, c10::Device device) {
  const auto has_backend = [&](c10::DeviceType type) {
    return std::ranges::count(group.getDeviceTypes(), type, &c10::Device::type) > 0;
  };
  if (!has_backend(device.type())) {
    detail::fail_on(group.getRank(), "the process group has no backend for the device {}",
                    device.str());
  }
  InitOptions options{.device = device, .group = group.getBackend(device.type())};
  const std::string kind = options.group->getBackendName();
  if (kind != "gloo" && !kind.starts_with("nccl")) {
    options.control_group = has_backend(at::kCPU) ? group.getBackend(at::kCPU) : nullptr;
    return options;
  }
  const auto make = [device, store = group.getStore(), own = group.getRank(),
                     prefix = "libfsdp/" + group.getGroupName(),
                     timeout = options.group->getBackendOptions()->timeout](
                        bool gloo, const std::vector<int>& ranks) {
    const auto name =
        fmt::format("{}/{}-{}-{}-{}", prefix, gloo, ranks.front(), ranks.back(), ranks.size());
    const compat::GroupSpec spec{
        .store = c10::make_intrusive<c10d::PrefixStore>(name, store),
        .name = name,
        .rank = static_cast<int>(std::ranges::find(ranks, own) - ranks.begin()),
        .size = static_cast<int>(ranks.size()),
        .timeout = timeout};
    return gloo ? compat::create_gloo(spec, /*loopback=*/false) : compat::create_nccl(spec, device);
  };
  options.make_subgroup = [make, gloo = kind == "gloo"](const std::vector<int>& ranks) {
    return make(gloo, ranks);
  };
  if (has_backend(at::kCPU) && group.getBackend(at::kCPU)->getBackendName() == "gloo") {
    options.control_group = group.getBackend(at::kCPU);
  } else if (group.getSize() > 1) {
    std::vector<int> all(group.getSize());
    std::iota(all.begin(), all.end(), 0);
    options.control_group = make(/*gloo=*/true, all);
  }
  return options;
}

World world_on(const std::string& group_name, c10::Device device, bool as_default) {
  const InitOptions options = options_on(*c10d::resolve_process_group(group_name), device);
  return as_default && !detail::has_default_world() ? init(options) : World(options);
}

// Another thread's barrier, or one inside backward, has no place in the engine's order.
void serve_until_barrier(const World& world) {
  if (world.engine()->is_owned_by_this_thread() &&
      compat::graph_task_id() == compat::kNoGraphTask) {
    const detail::Meeting all_here(*world.engine(), "calling torch.distributed.barrier");
  }
}

py::dict dict_of(const Stats& s) {
  py::dict result;
  for (const auto& [name, value] : std::initializer_list<std::pair<const char*, std::int64_t>>{
           {"gathers", s.gathers},
           {"reductions", s.reductions},
           {"all_reduces", s.all_reduces},
           {"votes", s.votes},
           {"allocations", s.allocations},
           {"all_gather_bytes", s.all_gather_bytes},
           {"reduce_scatter_bytes", s.reduce_scatter_bytes},
           {"all_reduce_bytes", s.all_reduce_bytes},
           {"live_bytes", s.live_bytes},
           {"peak_live_bytes", s.peak_live_bytes},
           {"resident_bytes", s.resident_bytes},
           {"peak_resident_bytes", s.peak_resident_bytes}}) {
    result[name] = value;
  }
  return result;
}

}  // namespace

void bind_world(py::module_& module) {
  py::class_<World>(module, "World", "The ranks that train together.")
      .def("rank", &World::rank)
      .def("size", &World::size)
      .def("device", &World::device)
      .def("backend", &World::backend)
      .def("set_resident_budget", &World::set_resident_budget, py::arg("bytes"), Unlocked())
      .def("move_to_this_thread", &World::move_to_this_thread)
      .def("stats", [](const World& world) { return dict_of(world.stats()); })
      .def("reset_peak_stats", &World::reset_peak_stats);
  module.def("world_on", world_on, Unlocked());
  module.def(
      "launched_world",
      [](std::optional<c10::Device> device) {
        return detail::has_default_world() ? init() : init({.device = device});
      },
      Unlocked());
  module.def("serve_until_barrier", serve_until_barrier, Unlocked());
  module.def("seed_ranks", seed_ranks, Unlocked());
  module.def("mean_of_number", py::overload_cast<double, double, const World&>(mean_over_ranks),
             Unlocked());
  module.def("mean_of_tensor",
             py::overload_cast<const at::Tensor&, double, const World&>(mean_over_ranks),
             Unlocked());
}

}  // namespace fsdp::python

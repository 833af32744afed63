#include <c10/util/env.h>
#include <fsdp/ranks.h>
#include <fsdp/world.h>
#include <pybind11/chrono.h>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <algorithm>

#include "api/world.h"
#include "comm/bootstrap/connect.h"
#include "comm/bootstrap/group_maker.h"
#include "compat/autograd.h"
#include "compat/backends.h"
#include "compat/storage.h"
#include "engine/meeting.h"
#include "python/bindings.h"
#include "support/fail.h"

namespace fsdp::python {
namespace {

using Timeout = std::chrono::milliseconds;

// Further groups come from the group's store. `new_group` would need the ranks outside them too.
InitOptions options_on(c10d::ProcessGroup& group, c10::Device device,
                       std::optional<Timeout> timeout) {
  const auto has_backend = [&](c10::DeviceType type) {
    return std::ranges::count(group.getDeviceTypes(), type, &c10::Device::type) > 0;
  };
  if (!has_backend(device.type())) {
    detail::fail_on(group.getRank(), "the process group has no backend for the device {}",
                    device.str());
  }
  InitOptions options{
      .device = device, .timeout = timeout, .group = group.getBackend(device.type())};
  const bool nccl = detail::traits_of(options.group).runs_on_device;
  if (!detail::traits_of(options.group).can_be_made) {
    options.control_group = has_backend(at::kCPU) ? group.getBackend(at::kCPU) : nullptr;
    return options;
  }
  const auto job_timeout = std::min(
      options.group->getBackendOptions()->timeout,
      timeout.value_or(detail::read_timeout(c10::utils::get_env).value_or(Timeout::max())));
  try {
    const detail::GroupMaker maker({.rank = group.getRank(),
                                    .size = group.getSize(),
                                    .device = device,
                                    .timeout = job_timeout,
                                    .name = "libfsdp/" + group.getGroupName(),
                                    .store_host = c10::utils::get_env("MASTER_ADDR").value_or(""),
                                    .store_server = "the process group's store",
                                    .choice = detail::read_backend(c10::utils::get_env)},
                                   [store = group.getStore()] { return store; });
    if (has_backend(at::kCPU) && detail::traits_of(group.getBackend(at::kCPU)).can_be_made) {
      options.control_group = group.getBackend(at::kCPU);
    } else if (group.getSize() > 1) {
      options.control_group = maker.make_for_all(/*nccl=*/false);
    }
    // Collectives on one communicator match by their order, and the program's own would fall
    // between different prefetches on different ranks.
    options.group = nccl ? maker.make_for_all(nccl) : maker.fastest_beside(options.group);
    if (detail::traits_of(options.group).is_on_one_host) {
      options.control_group = maker.fastest_beside(options.control_group);
    }
    options.make_subgroup = maker.subgroups_like(options.group);
  } catch (const UsageError&) {
    throw;
  } catch (const std::exception& error) {
    detail::fail_on<CommError>(group.getRank(),
                               "every rank of the group must call fully_shard or init, but {}",
                               detail::reason_of(error));
  }
  return options;
}

// `destroy_process_group` takes the name out of the registry, and a later group may get it.
detail::GroupIfOpen if_open(const std::string& name, const detail::Backend& backend,
                            c10::DeviceType type) {
  return [=]() -> detail::Backend {
    try {
      return c10d::resolve_process_group(name)->getBackend(type) == backend ? backend : nullptr;
    } catch (const c10::Error&) {
      return {};
    }
  };
}

World world_on(const std::string& group_name, c10::Device device, std::optional<Timeout> timeout,
               const std::optional<std::string>& trace, bool as_default) {
  const auto group = c10d::resolve_process_group(group_name);
  InitOptions options = options_on(*group, detail::with_index(device), timeout);
  options.trace = trace;
  const detail::Backend programs = group->getBackend(device.type());
  return detail::make_world(options,
                            detail::traits_of(programs).runs_on_device
                                ? if_open(group_name, programs, device.type())
                                : nullptr,
                            as_default);
}

// Another thread's barrier, or one inside backward, has no place in the engine's order.
void serve_until_barrier(const World& world) {
  if (world.engine()->context().is_owned_by_this_thread() &&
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
           {"prefetch_hits", s.prefetch_hits},
           {"prefetch_misses", s.prefetch_misses},
           {"all_gather_bytes", s.all_gather_bytes},
           {"reduce_scatter_bytes", s.reduce_scatter_bytes},
           {"all_reduce_bytes", s.all_reduce_bytes},
           {"all_to_all_bytes", s.all_to_all_bytes},
           {"live_bytes", s.live_bytes},
           {"peak_live_bytes", s.peak_live_bytes},
           {"resident_bytes", s.resident_bytes},
           {"peak_resident_bytes", s.peak_resident_bytes}}) {
    result[name] = value;
  }
  result["gather_wait_seconds"] = s.gather_wait_seconds;
  result["reduction_wait_seconds"] = s.reduction_wait_seconds;
  result["vote_seconds"] = s.vote_seconds;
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
      .def("summary", &World::summary)
      .def("reset_peak_stats", &World::reset_peak_stats);
  module.def("world_on", world_on, Unlocked());
  module.def(
      "launched_world",
      [](std::optional<c10::Device> device, std::optional<Timeout> timeout,
         const std::optional<std::string>& trace) {
        return detail::has_default_world() && !timeout && !trace
                   ? init()
                   : init({.device = device, .timeout = timeout, .trace = trace});
      },
      Unlocked());
  module.def("serve_until_barrier", serve_until_barrier, Unlocked());
  module.def("follow_profiler",
             [](const py::function& change) { compat::follow_profiler([&] { change(); }); });
  module.def("seed_ranks",
             py::overload_cast<std::optional<std::uint64_t>, const World&>(seed_ranks), Unlocked());
  module.def("mean_of_number", py::overload_cast<double, double, const World&>(mean_over_ranks),
             Unlocked());
  module.def("mean_of_tensor",
             py::overload_cast<const at::Tensor&, double, const World&>(mean_over_ranks),
             Unlocked());
}

}  // namespace fsdp::python

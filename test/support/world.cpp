#include "support/world.h"

#include <c10/util/env.h>
#include <fmt/ranges.h>
#include <torch/utils.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <algorithm>
#include <numeric>

#include "comm/transport/backend_traits.h"
#include "compat/gpus.h"
#include "device/device.h"

namespace fsdp::test {
namespace {

constexpr std::chrono::seconds kTimeout{60};

World launch() {
  const auto device = c10::utils::get_env("FSDP_TEST_DEVICE");
  return init(
      {.device = device ? std::optional(c10::Device(*device)) : std::nullopt, .timeout = kTimeout});
}

std::string new_name() {
  static int names = 0;
  return "all-" + std::to_string(names++);
}

std::vector<int> all_ranks() {
  std::vector<int> all(ranks());
  std::iota(all.begin(), all.end(), 0);
  return all;
}

compat::GroupSpec spec_of(const std::string& name, const std::vector<int>& members) {
  c10::intrusive_ptr<c10d::Store> store = c10::make_intrusive<c10d::HashStore>();
  if (ranks() > 1) {
    c10d::TCPStoreOptions options;
    options.port = std::stoi(c10::utils::get_env("MASTER_PORT").value_or(""));
    options.waitWorkers = false;
    store = c10::make_intrusive<c10d::TCPStore>("127.0.0.1", options);
  }
  const std::string prefix = fmt::format("test/{}/{}", name, fmt::join(members, ","));
  return {.store = c10::make_intrusive<c10d::PrefixStore>(prefix, store),
          .name = prefix,
          .rank = static_cast<int>(std::ranges::find(members, rank()) - members.begin()),
          .size = static_cast<int>(members.size()),
          .timeout = kTimeout};
}

}  // namespace

const World& world() {
  static const World* const launched = new World(without_budget(launch()));  // Never destroyed.
  return *launched;
}

void seed(std::uint64_t value) {
  torch::manual_seed(value);
  if (sim::is_installed()) {  // LibTorch seeds only its own devices.
    at::Generator(at::globalContext().defaultGenerator(world().device())).set_current_seed(value);
  }
}

World without_budget(World world) {
  world.set_resident_budget(0);
  return world;
}

compat::Backend new_gloo_group() {
  return compat::create_gloo(spec_of(new_name(), all_ranks()), "127.0.0.1");
}

compat::Backend device_group(const std::string& name, const std::vector<int>& members) {
  const compat::GroupSpec spec = spec_of(name, members);
  return world().backend().starts_with("nccl") ? compat::gpus().create_nccl(spec, device())
                                               : compat::create_gloo(spec, "127.0.0.1");
}

InitOptions own_groups() {
  return own_groups(new_name(), all_ranks());
}

InitOptions own_groups(const std::string& name, const std::vector<int>& members) {
  InitOptions options{.device = device(), .group = device_group(name, members)};
  if (detail::traits_of(options.group).runs_on_device) {
    options.control_group = compat::create_gloo(spec_of(name + "-votes", members), "127.0.0.1");
  }
  return options;
}

ShardedModule shard(ModuleRef module, ShardOptions options) {
  options.world = options.world.value_or(world());
  return fully_shard(module, options);
}

void shard_children(ModuleRef module, const ShardOptions& options) {
  for (const auto& child : module->children()) {
    if (!annotations::is_managed(*child)) {
      shard(child, options);
    }
  }
  shard(module, options);
}

}  // namespace fsdp::test

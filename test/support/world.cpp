#include "support/world.h"

#include <c10/util/env.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

namespace fsdp::test {
namespace {

constexpr std::chrono::seconds kTimeout{60};

const World& launched_world() {
  static const World launched = init({.timeout = kTimeout});
  return launched;
}

}  // namespace

const World& world() {
  return launched_world();
}

compat::Backend new_gloo_group() {
  static int groups = 0;
  const World& launched = launched_world();
  c10::intrusive_ptr<c10d::Store> store = c10::make_intrusive<c10d::HashStore>();
  if (launched.size() > 1) {
    c10d::TCPStoreOptions options;
    options.port = std::stoi(c10::utils::get_env("MASTER_PORT").value_or(""));
    options.waitWorkers = false;
    store = c10::make_intrusive<c10d::TCPStore>("127.0.0.1", options);
  }
  const std::string prefix = "test/" + std::to_string(groups++);
  return compat::create_gloo({.store = c10::make_intrusive<c10d::PrefixStore>(prefix, store),
                              .rank = launched.rank(),
                              .size = launched.size(),
                              .timeout = kTimeout},
                             /*loopback=*/true);
}

ShardedModule shard(ModuleRef module, ShardOptions options) {
  options.world = options.world.value_or(world());
  return fully_shard(module, options);
}

void shard_children(ModuleRef module, const ShardOptions& options) {
  for (const auto& child : module->children()) {
    shard(child, options);
  }
  shard(module, options);
}

}  // namespace fsdp::test

#include "support/world.h"

#include <c10/util/env.h>
#include <fmt/ranges.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <algorithm>
#include <numeric>

#include "runtime/engine.h"
#include "support/checker.h"
#include "support/late_backend.h"
#include "support/watched_allocator.h"

namespace fsdp::test {
namespace {

constexpr std::chrono::seconds kTimeout{60};

// With FSDP_TEST_DEVICE=cuda, a rank that finds no GPU fails.
const World& launched_world() {
  const auto device = c10::utils::get_env("FSDP_TEST_DEVICE");
  static const World launched = init(
      {.device = device ? std::optional(c10::Device(*device)) : std::nullopt, .timeout = kTimeout});
  return launched;
}

World checked_world() {
  const std::shared_ptr<Checker>& checker = Checker::instance();
  watch_allocations([&](const void* data, std::size_t bytes) { checker->allocated(data, bytes); },
                    [&](const void* data) { checker->freed(data); });
  const bool null_work = c10::utils::has_env("FSDP_TEST_NULL_WORK");
  const auto poison = [](const at::Tensor& bytes) {
    std::fill_n(static_cast<std::uint8_t*>(bytes.data_ptr()), bytes.nbytes(), kNanByte);
  };
  return World(std::make_shared<detail::Engine>(
      detail::Connection{.device = c10::kCPU,
                         .group = late_backend(new_gloo_group(), null_work),
                         .control = new_gloo_group(),
                         .streams = checker,
                         .make_subgroup =
                             [=](const std::vector<int>& members) {
                               return late_backend(gloo_group("checked", members), null_work);
                             },
                         .timeout = kTimeout,
                         .stock_collectives = true,
                         .on_pool_return = poison}));
}

}  // namespace

bool is_checked() {
  return c10::utils::get_env("FSDP_TEST_WORLD") == "checked";
}

const World& world() {
  // Never destroyed, like the default world.
  static const World* const chosen =
      new World(without_budget(is_checked() ? checked_world() : launched_world()));
  return *chosen;
}

World without_budget(World world) {
  world.set_resident_budget(0);
  return world;
}

compat::Backend new_gloo_group() {
  static int groups = 0;
  std::vector<int> all(launched_world().size());
  std::iota(all.begin(), all.end(), 0);
  return gloo_group("all-" + std::to_string(groups++), all);
}

compat::Backend gloo_group(const std::string& name, const std::vector<int>& members) {
  const World& launched = launched_world();
  c10::intrusive_ptr<c10d::Store> store = c10::make_intrusive<c10d::HashStore>();
  if (launched.size() > 1) {
    c10d::TCPStoreOptions options;
    options.port = std::stoi(c10::utils::get_env("MASTER_PORT").value_or(""));
    options.waitWorkers = false;
    store = c10::make_intrusive<c10d::TCPStore>("127.0.0.1", options);
  }
  const std::string prefix = fmt::format("test/{}/{}", name, fmt::join(members, ","));
  const auto own = std::ranges::find(members, launched.rank()) - members.begin();
  return compat::create_gloo({.store = c10::make_intrusive<c10d::PrefixStore>(prefix, store),
                              .rank = static_cast<int>(own),
                              .size = static_cast<int>(members.size()),
                              .timeout = kTimeout},
                             "127.0.0.1");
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

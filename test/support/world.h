#pragma once

#include <fsdp/fsdp.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "compat/backends.h"

namespace fsdp::test {

using Catch::Matchers::ContainsSubstring;

/// The world that the suite runs in. With FSDP_TEST_DEVICE, "cuda" or "sim", a rank that finds no
/// such device fails.
const World& world();

/// The tests' models would all stay resident by default, and nothing would be gathered twice.
World without_budget(World world);

inline c10::Device device() {
  return world().device();
}

/// `torch::manual_seed`, for the test device too.
void seed(std::uint64_t value);

inline int rank() {
  return world().rank();
}

inline int ranks() {
  return world().size();
}

/// A new Gloo group of all ranks. Every rank must call it.
compat::Backend new_gloo_group();

/// A group of these ranks for the suite's device, which all call it with a name that they have not
/// used before.
compat::Backend device_group(const std::string& name, const std::vector<int>& members);

/// The options for a further world on such groups, by default of all ranks.
InitOptions own_groups();
InitOptions own_groups(const std::string& name, const std::vector<int>& members);

/// `fully_shard` in the suite's world.
ShardedModule shard(ModuleRef module, ShardOptions options = {});

/// A unit for each child that has none yet, and one for the rest.
void shard_children(ModuleRef module, const ShardOptions& options = {});

}  // namespace fsdp::test

#pragma once

#include <fsdp/fsdp.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "compat/backends.h"

namespace fsdp::test {

using Catch::Matchers::ContainsSubstring;

/// FSDP_TEST_WORLD=checked runs the suite under the ordering checker, on the late backend.
bool is_checked();

/// The world that the suite runs in.
const World& world();

/// The tests' models would all stay resident by default, and nothing would be gathered twice.
World without_budget(World world);

inline int rank() {
  return world().rank();
}

inline int ranks() {
  return world().size();
}

/// A new Gloo group of all ranks. Every rank must call it.
compat::Backend new_gloo_group();

/// A Gloo group of these ranks, which all call it with a name that they have not used before.
compat::Backend gloo_group(const std::string& name, const std::vector<int>& members);

/// `fully_shard` in the suite's world.
ShardedModule shard(ModuleRef module, ShardOptions options = {});

/// A unit for each child that has none yet, and one for the rest.
void shard_children(ModuleRef module, const ShardOptions& options = {});

}  // namespace fsdp::test

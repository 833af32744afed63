#pragma once

// Decides what one `fully_shard` call will do, and refuses it before anything has changed.

#include <fsdp/options.h>

#include <vector>

#include "runtime/adopt.h"

namespace fsdp::detail {

struct PlannedUnit {
  Root root;
  UnitOptions options;
};

/// Throws if a root is sharded already, or lies under a module that is. With `auto_wrap`, also if
/// anything below one is.
void check_nesting(const Roots& roots, const Ignored& ignored, bool auto_wrap, int rank);

/// The submodules that the policy picks, children first. Throws if there are none.
std::vector<PlannedUnit> plan_auto_wrap(const Roots& roots, const Ignored& ignored,
                                        const ShardOptions& options, const Engine& engine);

/// Throws if the mesh or the smaller group doesn't fit the world. `where` names the module.
UnitOptions resolve_options(const ShardOptions& options, const Engine& engine,
                            const std::string& where);

}  // namespace fsdp::detail

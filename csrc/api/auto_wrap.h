#pragma once

// Decides what one `fully_shard` call will do, and refuses it before anything has changed.

#include <fsdp/options.h>

#include <functional>
#include <vector>

#include "module/adopt.h"

namespace fsdp::detail {

/// What a plan needs to know of a world, which may be an imagined one.
struct WorldOutline {
  int rank = 0;
  int size = 1;
  std::function<bool(const MeshShape&)> can_make;
};

struct PlannedUnit {
  Root root;
  UnitOptions options;
};

/// The parameters that the options tell to ignore, and all that a walk must pass over for them.
std::vector<at::Tensor> parameters_to_ignore(const ShardOptions& options, int rank);
Ignored all_ignored(const ShardOptions& options, int rank);

/// Throws if a root is sharded already and has gained nothing since, or lies under a module that is
/// sharded. With `auto_wrap`, also if anything below one is.
void check_nesting(const Roots& roots, const Ignored& ignored, bool auto_wrap, int rank);

/// The submodules that the policy picks, children first. Throws if there are none.
std::vector<PlannedUnit> plan_auto_wrap(const Roots& roots, const Ignored& ignored,
                                        const ShardOptions& options, const WorldOutline& world);

/// Throws if the parameters that are still available below the roots can't become units with these
/// options. They are then no longer available.
void check_units(const Roots& roots, const UnitOptions& options, Ignored& unavailable,
                 const Engine& engine, const WorldOutline& world);

/// Throws if the mesh or the smaller group doesn't fit the world, or the policy is unsound. `where`
/// names the module.
UnitOptions resolve_options(const ShardOptions& options, const WorldOutline& world,
                            const std::string& where);

}  // namespace fsdp::detail

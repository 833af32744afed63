#pragma once

#include <fsdp/sharded_module.h>

#include <memory>
#include <vector>

#include "module/scan.h"

namespace fsdp::detail {

using Owners = std::vector<std::shared_ptr<UnitOwner>>;

/// For modules that `fully_shard` was given together.
ShardedModule controls_of(const Roots& roots);

/// Those that are still alive.
Owners lock_all(const ShardedModule::Units& units);

}  // namespace fsdp::detail

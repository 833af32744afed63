#pragma once

#include <torch/nn/module.h>

#include <memory>

#include "runtime/managed.h"

namespace fsdp::detail {

/// Makes a unit of the module's parameters that have none, and hooks them. Returns null if there
/// are no such parameters. If it throws a UsageError, the module is as it was.
std::shared_ptr<UnitOwner> adopt(const std::shared_ptr<Engine>& engine, torch::nn::Module& module,
                                 bool reshard_after_forward);

}  // namespace fsdp::detail

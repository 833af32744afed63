#pragma once

#include <fsdp/optimizer_adapter.h>

namespace fsdp::detail {

/// By the optimizer's exact type, since a subclass may keep state of its own. Throws if it has
/// none.
OptimizerAdapter adapter_for(const torch::optim::Optimizer& optimizer);

}  // namespace fsdp::detail

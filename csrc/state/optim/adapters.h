#pragma once

#include <fsdp/optimizer_adapter.h>

namespace fsdp::detail {

/// For a class that stands for optimizers of many types.
class DescribedOptimizer : public torch::optim::Optimizer {
 public:
  using Optimizer::Optimizer;
  [[nodiscard]] virtual OptimizerAdapter adapter() const = 0;
};

/// By the optimizer's exact type, since a subclass may keep state of its own. Throws if it has
/// none.
OptimizerAdapter adapter_for(const torch::optim::Optimizer& optimizer);

bool has_adapter(const torch::optim::Optimizer& optimizer);

/// Keeps this rank's rows of the state that is plain and has the shape of its shard.
void cut_whole_state(torch::optim::Optimizer& optimizer);

}  // namespace fsdp::detail

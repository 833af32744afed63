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

}  // namespace fsdp::detail

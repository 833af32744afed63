#pragma once

#include <torch/optim/adamw.h>

namespace fsdp::optim {

/// LibTorch's own options for AdamW.
using torch::optim::AdamWOptions;

/// A faster replacement for `torch::optim::AdamW`, with the same constructors, options, state and
/// checkpoints. Its results differ only by rounding. It also takes plain parameters.
class AdamW : public torch::optim::AdamW {
 public:
  using torch::optim::AdamW::AdamW;

  /// Updates the parameters with one call of ATen's fused kernel for each parameter group.
  at::Tensor step(LossClosure closure = nullptr) override;
};

}  // namespace fsdp::optim

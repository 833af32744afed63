#pragma once

#include <torch/optim/adamw.h>

namespace fsdp::optim {

using torch::optim::AdamWOptions;

/// LibTorch's AdamW, with its options, groups, state and checkpoints, but a faster step: one call
/// of ATen's fused kernel a group, on runs of neighbouring shards. It takes plain parameters too.
class AdamW : public torch::optim::AdamW {
 public:
  using torch::optim::AdamW::AdamW;

  at::Tensor step(LossClosure closure = nullptr) override;
};

}  // namespace fsdp::optim

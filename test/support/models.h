#pragma once

#include <torch/torch.h>

#include <functional>
#include <vector>

#include "support/checks.h"
#include "support/parity.h"

namespace fsdp::test {

namespace nn = torch::nn;

/// Equal layers in a row. Their units have one size, so two that swapped would raise no error.
struct Stack : nn::Module {
  explicit Stack(int depth = 4, std::int64_t width = 6) : width(width) {
    for (int i = 0; i < depth; ++i) {
      layers.emplace_back(register_module("layer" + std::to_string(i), nn::Linear(width, width)));
    }
  }

  Tensor through(const std::vector<int>& path, Tensor x) {
    for (const int layer : path) {
      x = layers[layer](x).tanh();
    }
    return x;
  }

  Tensor forward(Tensor x) {
    for (auto& layer : layers) {
      x = layer(x).tanh();
    }
    return x;
  }

  [[nodiscard]] Tensor input(int rank, int step) const { return batch(rank, step, {3, width}); }
  Tensor loss(int rank, int step) { return forward(input(rank, step)).square().mean(); }

  auto losses() {
    return [this](int rank, int step) { return loss(rank, step); };
  }

  std::int64_t width;
  std::vector<nn::Linear> layers;
};

/// Recomputes a function in a backward of its own, as reentrant activation checkpointing does.
Tensor checkpoint(const std::function<Tensor(const Tensor&)>& function, const Tensor& input);

/// One step of the optimizer on this rank's batch.
inline void take_step(Stack& model, torch::optim::Optimizer& optimizer, int step = 0) {
  optimizer.zero_grad();
  model.loss(rank(), step).backward();
  optimizer.step();
}

}  // namespace fsdp::test

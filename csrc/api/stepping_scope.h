#pragma once

#include <torch/nn/module.h>

#include "engine/engine.h"

namespace fsdp::detail {

/// What `StepInBackward` does in C++ and in Python alike.
class SteppingScope {
 public:
  /// `step` gets those of the parameters that have their gradients.
  SteppingScope(const torch::nn::Module& module, const Tensors& parameters,
                BackwardPass::Step step);
  ~SteppingScope() { end(); }
  SteppingScope(const SteppingScope&) = delete;
  SteppingScope& operator=(const SteppingScope&) = delete;

 private:
  void end() noexcept;

  std::shared_ptr<Engine> engine_;
  std::vector<std::shared_ptr<Unit>> units_;
};

}  // namespace fsdp::detail

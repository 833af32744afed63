#pragma once

#include <fsdp/module_ref.h>
#include <torch/optim/optimizer.h>

#include <functional>
#include <memory>
#include <vector>

namespace fsdp {
namespace detail {
class SteppingScope;
}  // namespace detail

/// While it lives, each backward steps the optimizers itself, one unit at a time, as soon as that
/// unit's gradients are reduced, and then frees those. The weights come out the same as from a step
/// after backward. Hooks on the parameters run as their unit is reduced too, before its step.
///
/// To accumulate gradients, run the earlier backwards outside the scope, or under `no_sync`. Every
/// rank must make the scope. It throws `UsageError` for an optimizer that needs whole parameters,
/// such as `Muon`, and so does any later use of a freed gradient, such as clipping.
class StepInBackward {
 public:
  /// With no optimizer, only the hooks run early.
  explicit StepInBackward(
      ModuleRef module,
      const std::vector<std::reference_wrapper<torch::optim::Optimizer>>& optimizers = {});
  StepInBackward(ModuleRef module, torch::optim::Optimizer& optimizer);

 private:
  std::shared_ptr<detail::SteppingScope> scope_;
};

}  // namespace fsdp

#pragma once

// State dicts for optimizers, keyed by the parameters' names in the plain model. The optimizer must
// be SGD, Adam, AdamW, RMSprop or Adagrad, or a type that was given to `register_optimizer`. Every
// rank must make these calls, and they throw on every rank or on none.

#include <fsdp/state_dict.h>
#include <fsdp/values.h>
#include <torch/optim/optimizer.h>

#include <set>
#include <string>
#include <vector>

namespace fsdp {

/// The part of an optimizer's state dict that holds no tensors.
struct OptimizerOutline {
  /// One parameter group.
  struct Group {
    /// The names of the group's parameters.
    std::vector<std::string> params;

    /// The group's options, such as `lr`.
    Values options;
  };

  /// The name of the optimizer's type, such as "AdamW".
  std::string type;

  /// The parameter groups, in the optimizer's order.
  std::vector<Group> param_groups;

  /// The fields of the state, such as `step`, that have one value for a whole parameter.
  std::set<std::string> scalar_fields;
};

/// An optimizer's options and state.
struct OptimizerStateDict : OptimizerOutline {
  /// The state, with keys of the form `<parameter>.<field>`. A scalar is a zero-dim tensor on the
  /// CPU. A parameter that the optimizer has no state for has no entries.
  StateDict state;
};

/// Gathers the optimizer's state, and returns copies of the whole tensors.
OptimizerStateDict full_optimizer_state_dict(ModuleRef module, torch::optim::Optimizer& optimizer,
                                             const StateDictOptions& options = {});

/// Returns copies of this rank's rows of the optimizer's state.
OptimizerStateDict sharded_optimizer_state_dict(ModuleRef module,
                                                torch::optim::Optimizer& optimizer,
                                                const StateDictOptions& options = {});

/// Loads a full or sharded state dict into an optimizer of the same type, with the same groups. If
/// the dict lists a parameter without state, the optimizer's state for it is removed. If the call
/// throws, the optimizer is unchanged.
LoadReport load_optimizer_state_dict(ModuleRef module, torch::optim::Optimizer& optimizer,
                                     const OptimizerStateDict& state,
                                     const LoadOptions& options = {});

}  // namespace fsdp

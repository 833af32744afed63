#pragma once

// An optimizer's state and options, under the plain model's names. It must be a stock element-wise
// optimizer, or one given to `register_optimizer`. Every rank must make these calls, and they throw
// on every rank or on none.

#include <fsdp/state_dict.h>
#include <fsdp/values.h>
#include <torch/optim/optimizer.h>

#include <set>
#include <string>
#include <vector>

namespace fsdp {

/// All of an optimizer's state that is not a tensor.
struct OptimizerOutline {
  struct Group {
    std::vector<std::string> params;
    Values options;
  };

  std::string type;
  std::vector<Group> param_groups;
  /// The fields, such as `step`, that have one value a parameter and not one an element.
  std::set<std::string> scalar_fields;
};

struct OptimizerStateDict : OptimizerOutline {
  /// Named `<parameter>.<field>`. A scalar is a zero-dim tensor on the CPU. A parameter that the
  /// optimizer has not stepped has no entries.
  StateDict state;
};

OptimizerStateDict full_optimizer_state_dict(ModuleRef module, torch::optim::Optimizer& optimizer,
                                             const StateDictOptions& options = {});

OptimizerStateDict sharded_optimizer_state_dict(ModuleRef module,
                                                torch::optim::Optimizer& optimizer,
                                                const StateDictOptions& options = {});

/// Takes either kind. The optimizer must have the same type and groups. A parameter that the dict
/// lists without state loses its own. If it throws, the optimizer is as it was.
LoadReport load_optimizer_state_dict(ModuleRef module, torch::optim::Optimizer& optimizer,
                                     const OptimizerStateDict& state,
                                     const LoadOptions& options = {});

}  // namespace fsdp

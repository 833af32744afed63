#pragma once

#include <fsdp/options.h>
#include <fsdp/sharded_module.h>
#include <torch/ordered_dict.h>

#include <memory>
#include <string>

namespace fsdp {

using NamedTensors = torch::OrderedDict<std::string, at::Tensor>;

/// It controls the unit, and goes wherever a module does: into a clip, a state dict, a checkpoint.
struct ShardedTensors : ShardedModule {
  /// For the optimizer, under the same names and in the same order.
  NamedTensors shards;
  /// Has the shards as its parameters, with a submodule for each dot in their names.
  std::shared_ptr<torch::nn::Module> module;

  operator ModuleRef() const { return module; }  // NOLINT(*-explicit-constructor)
};

/// `fully_shard` for code that has no module. The given tensors stay whole to the eye, as a
/// module's members do, so go on computing with them. A wrap policy sees the submodules that the
/// dots make.
ShardedTensors fully_shard(const NamedTensors& tensors, const ShardOptions& options = {});

}  // namespace fsdp

#pragma once

#include <fsdp/options.h>
#include <fsdp/sharded_module.h>
#include <torch/ordered_dict.h>

#include <memory>
#include <string>

namespace fsdp {

/// Tensors by name, as `named_parameters()` returns them.
using NamedTensors = torch::OrderedDict<std::string, at::Tensor>;

/// What `fully_shard` returns for tensors that have no module. It has the methods of
/// `ShardedModule`, and can be passed wherever a module can, such as to `clip_grad_norm` or
/// `save_checkpoint`.
struct ShardedTensors : ShardedModule {
  /// The shards to give to the optimizer, with the names and the order of the original tensors.
  NamedTensors shards;

  /// A module whose parameters are the shards. Each dot in their names makes a submodule.
  std::shared_ptr<torch::nn::Module> module;

  /// Converts to `module`.
  operator ModuleRef() const { return module; }  // NOLINT(*-explicit-constructor)
};

/// Shards tensors that belong to no module. Go on computing with the tensors that you passed, which
/// are now gathered on use, and give the result's `shards` to the optimizer. An auto-wrap policy
/// can pick the submodules that the dots in the names make. Every rank must call it.
ShardedTensors fully_shard(const NamedTensors& tensors, const ShardOptions& options = {});

}  // namespace fsdp

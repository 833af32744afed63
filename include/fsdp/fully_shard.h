#pragma once

#include <fsdp/module_ref.h>
#include <fsdp/options.h>
#include <fsdp/sharded_module.h>

#include <initializer_list>
#include <vector>

namespace fsdp {

/// Makes one unit of the module's parameters that no earlier call took, so call it on the children
/// first and on the root last. Every rank must make the same calls. If it throws a UsageError, the
/// model is as it was.
///
/// The module moves to the world's device and takes rank 0's weights and buffers. From then on
/// `parameters()` returns this rank's shards, so build the optimizer afterwards. The module's own
/// code still computes with whole tensors, and backward leaves the mean over ranks in the shards'
/// gradients.
///
/// Call it again on a module that has gained parameters since, such as a new head or an adapter.
ShardedModule fully_shard(ModuleRef module, const ShardOptions& options = {});

/// Makes one unit of several modules, such as a final norm and a head.
ShardedModule fully_shard(const std::vector<ModuleRef>& modules, const ShardOptions& options = {});

inline ShardedModule fully_shard(std::initializer_list<ModuleRef> modules,
                                 const ShardOptions& options = {}) {
  return fully_shard(std::vector(modules), options);
}

/// Plain data parallelism: `fully_shard` on a mesh of N copies, so every rank keeps all weights and
/// the gradients are all-reduced. Several units let that overlap backward.
ShardedModule replicate(ModuleRef module, ShardOptions options = {});

}  // namespace fsdp

#pragma once

#include <fsdp/module_ref.h>
#include <fsdp/options.h>
#include <fsdp/sharded_module.h>

#include <initializer_list>
#include <vector>

namespace fsdp {

/// Shards a module's parameters over the ranks. Those that no earlier call took become one unit, so
/// call it on the children first and on the root last. Every rank must make the same calls. If it
/// throws `UsageError`, the model is unchanged.
///
/// The module moves to the world's device and takes rank 0's weights and buffers. From then on
/// `parameters()` returns this rank's shards, so build the optimizer afterwards. The module's own
/// code still computes with whole tensors, and backward leaves the mean over the ranks in the
/// shards' gradients.
///
/// Call it again on a module that has gained parameters since, such as a new head or an adapter.
ShardedModule fully_shard(ModuleRef module, const ShardOptions& options = {});

/// Makes one unit of several modules, such as a final norm and a head.
ShardedModule fully_shard(const std::vector<ModuleRef>& modules, const ShardOptions& options = {});

inline ShardedModule fully_shard(std::initializer_list<ModuleRef> modules,
                                 const ShardOptions& options = {}) {
  return fully_shard(std::vector(modules), options);
}

/// Sets up data parallelism without sharding, like DDP: every rank keeps all weights, and gradients
/// are all-reduced. Pass an `auto_wrap` policy so that the all-reduces overlap with backward. Every
/// rank must call it. It throws `UsageError` if `options.mesh` is set.
ShardedModule replicate(ModuleRef module, ShardOptions options = {});

}  // namespace fsdp

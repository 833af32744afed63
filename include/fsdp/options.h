#pragma once

#include <fsdp/device_mesh.h>
#include <fsdp/module_ref.h>
#include <fsdp/policies.h>
#include <fsdp/world.h>
#include <fsdp/wrap.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <variant>
#include <vector>

namespace fsdp {

/// Arranges the ranks for hybrid sharding: several copies of the model, each sharded over some of
/// the ranks. The two numbers must multiply to the size of the world. If you set only one, the
/// other is worked out.
struct Mesh {
  /// The number of copies of the model. Gradients are all-reduced between them.
  std::optional<int> replicate = std::nullopt;

  /// The number of consecutive ranks that each copy is sharded over.
  std::optional<int> shard = std::nullopt;

  /// In place of those two, the axes of a `DeviceMesh` that each copy is sharded over.
  std::optional<DeviceMesh> shard_over = std::nullopt;

  /// Internal: beside DTensor's parallelism, the number of ranks whose gradients FSDP2 would
  /// average.
  std::optional<int> data_ranks = std::nullopt;
};

/// Options for `fully_shard`. They must be the same on every rank.
struct ShardOptions {
  /// A policy that picks submodules to become units of their own. The module itself takes the
  /// parameters that are left. A policy that picks nothing throws `UsageError`.
  std::optional<wrap::Policy> auto_wrap = std::nullopt;

  /// How the ranks are arranged. The default is one copy of the model, sharded over all ranks.
  Mesh mesh = {};

  /// Whether the unit's gathered parameters may be freed between its forward and its backward.
  /// False saves one all-gather in each step, and costs the memory of the whole parameters. A
  /// number, which must divide the mesh's `shard`, keeps them sharded over that many consecutive
  /// ranks, such as those of one host, so that backward gathers only among those.
  std::variant<bool, int> reshard_after_forward = true;

  /// The dtypes to compute and communicate in. By default nothing is cast.
  MixedPrecisionPolicy mp_policy = {};

  /// If set, the shards and their gradients are kept in host memory.
  std::optional<CPUOffloadPolicy> offload_policy = std::nullopt;

  /// Whether every BatchNorm below the module trains on the statistics of all ranks' batches, even
  /// one in a unit that an earlier call made. All ranks must then call them in the same order.
  bool sync_batch_norm = false;

  /// Modules to leave as they are, also in later calls on their parents. Their parameters are not
  /// moved, sharded or set to rank 0's values, and each rank keeps its own gradients for them.
  std::vector<ModuleRef> ignored_modules = {};

  /// Single parameters to leave as they are, in the same way as `ignored_modules`.
  std::vector<at::Tensor> ignored_params = {};

  /// The world to shard over. The default is that of `init()`.
  std::optional<World> world = std::nullopt;

  /// Returns the dimension along which to shard a parameter. The default is 0. Any other must be a
  /// multiple of the number of shards, and costs a copy after each all-gather.
  std::function<std::int64_t(const at::Tensor& parameter)> shard_dim = {};

  /// Internal: it matters only in a Python process, where shards are otherwise cut as DTensors are.
  bool keep_matrices_whole = false;
};

}  // namespace fsdp

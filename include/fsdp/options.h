#pragma once

#include <fsdp/module_ref.h>
#include <fsdp/policies.h>
#include <fsdp/world.h>
#include <fsdp/wrap.h>

#include <optional>
#include <variant>
#include <vector>

namespace fsdp {

/// `replicate` copies of the model, each sharded over `shard` consecutive ranks. The two must
/// multiply to the world's size, and one of them may be left for libfsdp to work out.
struct Mesh {
  std::optional<int> replicate = std::nullopt;
  std::optional<int> shard = std::nullopt;
};

struct ShardOptions {
  /// Makes units of the submodules that it picks, before the module itself.
  std::optional<wrap::Policy> auto_wrap = std::nullopt;

  /// By default one copy, sharded over all ranks.
  Mesh mesh = {};

  /// If false, the unit stays gathered from its forward to its backward: one all-gather less a
  /// step, for the memory of its full parameters. With a divisor of the mesh's `shard`, it stays
  /// sharded over that many consecutive ranks, such as one host's, and backward gathers among
  /// those.
  std::variant<bool, int> reshard_after_forward = true;

  MixedPrecisionPolicy mp_policy = {};
  std::optional<CPUOffloadPolicy> offload_policy = std::nullopt;

  /// Every BatchNorm below the module, also in units that earlier calls made, trains on the
  /// statistics of all ranks' batches. All ranks must then call each of them alike.
  bool sync_batch_norm = false;

  /// These stay as they are, also under later calls on their parents: not moved, not made equal to
  /// rank 0's, not sharded, and with each rank's own gradients.
  std::vector<ModuleRef> ignored_modules = {};
  std::vector<at::Tensor> ignored_params = {};

  /// By default the world of `init()`.
  std::optional<World> world = std::nullopt;
};

}  // namespace fsdp

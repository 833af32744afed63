#pragma once

#include <fsdp/module_ref.h>
#include <fsdp/world.h>

#include <memory>
#include <optional>

namespace fsdp {

namespace detail {
class UnitOwner;
}

struct ShardOptions {
  /// If false, the unit stays gathered from its forward to its backward: one all-gather less a
  /// step, for the memory of its full parameters.
  bool reshard_after_forward = true;

  /// By default the world of `init()`.
  std::optional<World> world = std::nullopt;
};

/// Controls the unit that one `fully_shard` call made. It may be dropped, and doesn't keep the
/// model alive. For a unit with no parameters, or whose model is gone, the methods do nothing.
class ShardedModule {
 public:
  explicit ShardedModule(std::weak_ptr<detail::UnitOwner> unit = {}) : unit_(std::move(unit)) {}

  /// Gathers the unit now and keeps it until `reshard()` or the end of the next backward, so that
  /// code may read its parameters' raw pointers. A write to a parameter invalidates the pointers.
  void unshard() const;

  /// Frees the unit's full parameters. The next use gathers them again.
  void reshard() const;

  /// Whether the unit's full parameters are in this rank's memory.
  [[nodiscard]] bool is_unsharded() const;

 private:
  std::weak_ptr<detail::UnitOwner> unit_;
};

/// Makes one unit of the module's parameters that no earlier call took, so call it on the children
/// first and on the root last. Every rank must make the same calls.
///
/// The module moves to the world's device and takes rank 0's weights and buffers. From then on
/// `parameters()` returns this rank's shards, so build the optimizer afterwards. The module's own
/// code still computes with whole tensors, and backward leaves the mean over ranks in the shards'
/// gradients.
ShardedModule fully_shard(ModuleRef module, const ShardOptions& options = {});

}  // namespace fsdp

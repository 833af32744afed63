#pragma once

#include <fsdp/comm_hook.h>
#include <fsdp/module_ref.h>

#include <iosfwd>
#include <memory>
#include <vector>

namespace fsdp {

namespace detail {
class UnitOwner;
}

/// Controls the unit that one `fully_shard` call made, like FSDP2's `FSDPModule`. You don't have to
/// keep it, and it doesn't keep the model alive. Once the model is gone, the methods do nothing.
///
/// Every rank must call the setters with the same arguments, outside backward. With `recurse`, a
/// setter also applies to the units of the submodules.
class ShardedModule {
 public:
  /// Internal: the units that the methods act on.
  using Units = std::vector<std::weak_ptr<detail::UnitOwner>>;

  /// Makes an object that controls no unit.
  ShardedModule() = default;

  /// Internal: `fully_shard` and `sharded_module` call it.
  ShardedModule(Units own, Units all) : own_(std::move(own)), all_(std::move(all)) {}

  /// Gathers the unit now, so that your code may read its parameters' raw pointers. It stays
  /// gathered until `reshard()`, the end of the next backward, or a write to any parameter.
  void unshard() const;

  /// Frees the unit's gathered parameters. The next use gathers them again.
  void reshard() const;

  /// Returns whether the unit's whole parameters are in this rank's memory.
  [[nodiscard]] bool is_unsharded() const;

  /// Turns the reduction of gradients on or off. Call it before forward. While it is off, each rank
  /// accumulates whole gradients by itself, and using a `.grad` throws. The next backward with it
  /// on reduces them. `no_sync` does the same for a scope.
  void set_requires_gradient_sync(bool sync, bool recurse = true) const;

  /// Turns only the all-reduce between a mesh's copies on or off. The reduce-scatter still runs, so
  /// the accumulated gradients stay sharded. It has no effect on a unit with a communication hook.
  void set_requires_all_reduce(bool all_reduce, bool recurse = true) const;

  /// If false, the unit stays gathered from its backward to the next forward, unless a parameter is
  /// written in between. That saves an all-gather when you accumulate gradients.
  void set_reshard_after_backward(bool reshard, bool recurse = true) const;

  /// If false, the unit stays gathered from its forward to its backward.
  void set_reshard_after_forward(bool reshard, bool recurse = true) const;

  /// Sets what the sum of the ranks' gradients is divided by. The default is the size of the world.
  /// It throws `UsageError` unless the factor is positive and finite.
  void set_gradient_divide_factor(double factor, bool recurse = true) const;

  /// Sets the units to prefetch when this one is used in forward, even beyond the resident budget.
  /// By default, or with an empty list, libfsdp prefetches the unit that came next in earlier
  /// steps. It throws `UsageError` unless this module and each of those has a unit of its own.
  void set_modules_to_forward_prefetch(const std::vector<ModuleRef>& modules) const;

  /// Does the same as `set_modules_to_forward_prefetch`, for backward.
  void set_modules_to_backward_prefetch(const std::vector<ModuleRef>& modules) const;

  /// Replaces the reduction of gradients with a hook. An empty hook restores the default. It throws
  /// `UsageError` if gradients from `no_sync` are not reduced yet.
  void register_comm_hook(const CommHook& hook, bool recurse = true) const;

  /// Prints a table of the units, with the bytes that each takes on a rank and its padding.
  friend std::ostream& operator<<(std::ostream& stream, const ShardedModule& module);

 private:
  friend class NoSync;

  Units own_;  // Empty if the units below took all parameters.
  Units all_;
};

/// Returns the controls of a module that was given to `fully_shard` or picked by an auto-wrap
/// policy. It throws `UsageError` for any other module.
ShardedModule sharded_module(ModuleRef module);

}  // namespace fsdp

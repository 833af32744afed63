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

/// Controls the unit that one `fully_shard` call made. It may be dropped, and doesn't keep the
/// model alive. Once the model is gone, the methods do nothing.
///
/// Every rank must call the setters alike, outside backward. With `recurse`, they also reach the
/// units below the module.
class ShardedModule {
 public:
  using Units = std::vector<std::weak_ptr<detail::UnitOwner>>;

  ShardedModule() = default;
  ShardedModule(Units own, Units all) : own_(std::move(own)), all_(std::move(all)) {}

  /// Gathers the unit now, so that code may read its parameters' raw pointers. It stays until
  /// `reshard()`, the end of the next backward, or a write to any parameter.
  void unshard() const;

  /// Frees the unit's full parameters. The next use gathers them again.
  void reshard() const;

  /// Whether the unit's full parameters are in this rank's memory.
  [[nodiscard]] bool is_unsharded() const;

  /// While false, each rank sums whole gradients by itself. The next backward with it true reduces
  /// them, and until then using a `.grad` throws. Set it before forward. See also `no_sync`.
  void set_requires_gradient_sync(bool sync, bool recurse = true) const;

  /// The same for the all-reduce between a mesh's copies alone, so the sums stay sharded.
  void set_requires_all_reduce(bool all_reduce, bool recurse = true) const;

  /// While false, the unit stays gathered for the next forward, unless a parameter is written.
  void set_reshard_after_backward(bool reshard, bool recurse = true) const;
  void set_reshard_after_forward(bool reshard, bool recurse = true) const;

  /// What the sum of the ranks' gradients is divided by. By default the world's size.
  void set_gradient_divide_factor(double factor, bool recurse = true) const;

  /// When this unit is used, gathers these, whatever the budget, in place of the next in the
  /// recorded order. An empty list goes back to that.
  void set_modules_to_forward_prefetch(const std::vector<ModuleRef>& modules) const;
  void set_modules_to_backward_prefetch(const std::vector<ModuleRef>& modules) const;

  /// Replaces the reduction of gradients. An empty hook restores it.
  void register_comm_hook(const CommHook& hook, bool recurse = true) const;

  /// A table of the units, with their bytes a rank and their padding.
  friend std::ostream& operator<<(std::ostream& stream, const ShardedModule& module);

 private:
  friend class NoSync;

  Units own_;  // Empty if the units below took all parameters.
  Units all_;
};

/// The controls of a module that was given to `fully_shard`, or that auto-wrap picked.
ShardedModule sharded_module(ModuleRef module);

}  // namespace fsdp

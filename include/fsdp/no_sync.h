#pragma once

#include <fsdp/sharded_module.h>

#include <memory>
#include <utility>
#include <vector>

namespace fsdp {

/// A guard for accumulating gradients without communication. It turns `set_requires_gradient_sync`
/// off for a module and the units below it, and restores the earlier settings when it ends. Every
/// rank must use it alike, and it should cover both forward and backward.
class NoSync {
 public:
  /// Turns the reduction of gradients off.
  explicit NoSync(const ShardedModule& module);
  ~NoSync();
  NoSync(const NoSync&) = delete;
  NoSync& operator=(const NoSync&) = delete;

 private:
  std::vector<std::pair<std::weak_ptr<detail::UnitOwner>, bool>> before_;
};

/// Returns a `NoSync` guard for a module. It throws `UsageError` where `sharded_module` does.
[[nodiscard]] inline NoSync no_sync(ModuleRef module) {
  return NoSync(sharded_module(module));
}

}  // namespace fsdp

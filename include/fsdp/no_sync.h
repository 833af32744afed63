#pragma once

#include <fsdp/sharded_module.h>

#include <memory>
#include <utility>
#include <vector>

namespace fsdp {

/// `set_requires_gradient_sync(false)` for a scope, which should cover forward and backward.
class NoSync {
 public:
  explicit NoSync(const ShardedModule& module);
  ~NoSync();
  NoSync(const NoSync&) = delete;
  NoSync& operator=(const NoSync&) = delete;

 private:
  std::vector<std::pair<std::weak_ptr<detail::UnitOwner>, bool>> before_;
};

[[nodiscard]] inline NoSync no_sync(ModuleRef module) {
  return NoSync(sharded_module(module));
}

}  // namespace fsdp

#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <fsdp/module_ref.h>

#include <utility>

namespace fsdp {

/// While one lives, the thread's large and random tensors get no memory: their operators are noted,
/// to be run later. Build a model inside it, with any `apply` and `to`, then shard it, and then
/// call `materialize` or load it. Any other such tensor gets its values when it is first used.
class DeferredInit {
 public:
  DeferredInit();

 private:
  c10::impl::IncludeDispatchKeyGuard trapped_;
};

/// Calls the function under a guard, and returns its result.
template <typename Function>
auto deferred_init(Function&& build) {
  const DeferredInit guard;
  return std::forward<Function>(build)();
}

/// Gives the parameters that have not been loaded the values that rank 0's constructor would have
/// given them, one at a time. The generators end as it would have left them, unless they have been
/// used since. Every rank calls it.
void materialize(ModuleRef module);

}  // namespace fsdp

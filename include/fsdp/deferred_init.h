#pragma once

// Builds a model that is too large for one process's memory.

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <fsdp/module_ref.h>

#include <utility>

namespace fsdp {

/// Options for `DeferredInit`.
struct DeferredInitOptions {
  /// Gives each random operator a stream of numbers of its own, which follows from the seed and the
  /// operators before it. `materialize` then divides the parameters among the ranks, so its time
  /// falls as they grow in number. The weights are the same on any number of ranks, but are other
  /// draws than the constructor would have made without the guard.
  bool independent_draws = false;
};

/// While this guard lives, the thread's random tensors and those over 1 MiB get no memory. The
/// operators on them are recorded, to be run later. Build the model inside it, including any
/// `apply` and `to`. Then call `fully_shard`, and then `materialize` or a load. A deferred tensor
/// that is not a sharded parameter gets its values when it is first used.
class DeferredInit {
 public:
  /// Starts deferring on the calling thread.
  explicit DeferredInit(const DeferredInitOptions& options = {});
  ~DeferredInit();
  DeferredInit(const DeferredInit&) = delete;
  DeferredInit& operator=(const DeferredInit&) = delete;

 private:
  c10::impl::IncludeDispatchKeyGuard trapped_;
  bool were_independent_;
};

/// Calls `build` under a `DeferredInit` guard, and returns its result.
template <typename Function>
auto deferred_init(Function&& build, const DeferredInitOptions& options = {}) {
  const DeferredInit guard(options);
  return std::forward<Function>(build)();
}

/// Initializes the deferred parameters that no load has filled, one at a time, with the values that
/// the model's constructor would have given on rank 0. The random-number generators end up as the
/// constructor would have left them, unless they have been used since. Neither holds under
/// `independent_draws`. Every rank must call it.
void materialize(ModuleRef module);

}  // namespace fsdp

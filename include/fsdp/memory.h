#pragma once

// What a rank holds, and what it would hold. Neither call communicates.

#include <fsdp/options.h>
#include <fsdp/stats.h>
#include <torch/optim/optimizer.h>

#include <functional>
#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

namespace fsdp {

/// For all units of the module's world. The peaks run from `World::reset_peak_stats`, and count the
/// optimizers' state as if it had always been there.
MemoryReport memory_report(
    ModuleRef module,
    const std::vector<std::reference_wrapper<torch::optim::Optimizer>>& optimizers = {});
MemoryReport memory_report(ModuleRef module, torch::optim::Optimizer& optimizer);

struct EstimateOptions {
  int ranks = 1;

  /// As for `fully_shard`, with an `auto_wrap` that makes the job's units.
  ShardOptions shard = {};

  /// Tensors for each parameter that trains: 2 for Adam, 1 for SGD with momentum.
  int optimizer_states = 2;

  /// Whether the units are called through `fsdp::call`, which holds each for its whole forward.
  bool through_call = false;

  /// As `World::backend` would say: over "gloo", ranks need room for their peers' gradients, and
  /// it and "shm" are for CPUs, which keep idle buffers. By default FSDP_BACKEND, or else "nccl".
  std::optional<std::string> backend = std::nullopt;

  std::int64_t resident_budget = kDefaultResidentBudget;
};

/// The peaks that `memory_report` would give in training, on the fullest rank. The module is not
/// sharded, and is best built under `DeferredInit`. Its submodules are taken to run in the order of
/// their registration.
MemoryUse estimate_memory(ModuleRef module, const EstimateOptions& options);

/// A table in MiB.
std::ostream& operator<<(std::ostream& stream, const MemoryUse& use);
std::ostream& operator<<(std::ostream& stream, const MemoryReport& report);

}  // namespace fsdp

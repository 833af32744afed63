#pragma once

// Measures and predicts the memory that a rank needs. Nothing here communicates, so one rank may
// call these functions alone.

#include <fsdp/options.h>
#include <fsdp/stats.h>
#include <torch/optim/optimizer.h>

#include <functional>
#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

namespace fsdp {

/// Returns this rank's current and peak bytes for all units in the module's world, and for the
/// state of the given optimizers. The peaks are those since the last `World::reset_peak_stats`, and
/// count the optimizers' state as if it had always existed.
MemoryReport memory_report(
    ModuleRef module,
    const std::vector<std::reference_wrapper<torch::optim::Optimizer>>& optimizers = {});
MemoryReport memory_report(ModuleRef module, torch::optim::Optimizer& optimizer);

/// Describes the job that `estimate_memory` makes its prediction for.
struct EstimateOptions {
  /// The number of ranks in the job.
  int ranks = 1;

  /// The options that the job passes to `fully_shard`. Set `auto_wrap` to describe its units.
  ShardOptions shard = {};

  /// How many tensors the optimizer keeps for each trained parameter: 2 for Adam, 1 for Muon or SGD
  /// with momentum, and 0 for Adafactor, whose factors are small.
  int optimizer_states = 2;

  /// Whether the job calls its units through `fsdp::call`, which keeps each one gathered for its
  /// whole forward.
  bool through_call = false;

  /// The job's backend, which decides what buffers it needs: "nccl" for GPUs, or "gloo" or "shm"
  /// for CPUs. The default is the environment variable `FSDP_BACKEND`, or else "nccl".
  std::optional<std::string> backend = std::nullopt;

  /// The bytes that the job passes to `World::set_resident_budget`.
  std::int64_t resident_budget = kDefaultResidentBudget;

  /// Whether the optimizer is `optim::AdamW8bit`. If so, `optimizer_states` is not used.
  bool eight_bit_state = false;

  /// Whether the job steps its optimizer in a `StepInBackward` scope.
  bool step_in_backward = false;
};

/// Predicts the peaks that `memory_report` would give during training, on the rank that holds the
/// most. It assumes that submodules run in the order they were registered. Pass a module that is
/// not sharded, ideally one built under `DeferredInit`. A sharded one throws `UsageError`.
MemoryUse estimate_memory(ModuleRef module, const EstimateOptions& options);

/// Prints the figures as a table, in MiB.
std::ostream& operator<<(std::ostream& stream, const MemoryUse& use);
std::ostream& operator<<(std::ostream& stream, const MemoryReport& report);

}  // namespace fsdp

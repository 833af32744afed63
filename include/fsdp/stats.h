#pragma once

#include <cstdint>

namespace fsdp {

/// For `World::set_resident_budget`. Below it, a second gather costs more than the memory is worth.
inline constexpr std::int64_t kDefaultResidentBudget = 16'777'216;

/// What one rank has done since it joined its world, and what it holds.
struct Stats {
  std::int64_t gathers = 0;      ///< All-gathers of a unit's parameters.
  std::int64_t reductions = 0;   ///< Reduce-scatters of a unit's gradients.
  std::int64_t all_reduces = 0;  ///< Of any kind, but for those of a lone rank.
  std::int64_t votes = 0;        ///< Times that the ranks stopped to agree.
  std::int64_t allocations = 0;  ///< Buffers taken from the device's allocator.

  // Times that the program came to a unit whose gather was under way already, or was not.
  std::int64_t prefetch_hits = 0;
  std::int64_t prefetch_misses = 0;

  // The host's time in waits. Shared memory moves its data then. Under NCCL only a stream waits for
  // a gather or a reduction, and a profiler shows for how long.
  double gather_wait_seconds = 0;
  double reduction_wait_seconds = 0;
  double vote_seconds = 0;

  // The sizes of the full tensors in each kind of collective, summed. A lone rank counts none.
  std::int64_t all_gather_bytes = 0;
  std::int64_t reduce_scatter_bytes = 0;
  std::int64_t all_reduce_bytes = 0;

  std::int64_t live_bytes = 0;  ///< Shards, their gradients, and buffers.
  std::int64_t peak_live_bytes = 0;
  std::int64_t resident_bytes = 0;  ///< Gathered parameters, a part of `live_bytes`.
  std::int64_t peak_resident_bytes = 0;
};

/// Bytes on one rank. Activations, buffers and the temporaries of operators are not among them.
struct MemoryUse {
  std::int64_t shards = 0;  ///< With their padding, and the parameters that stay whole.
  std::int64_t gradients = 0;
  std::int64_t optimizer = 0;
  std::int64_t gathered = 0;
  std::int64_t pool = 0;  ///< Gradients on their way to other ranks; on the CPU, idle buffers too.

  /// The five kinds peak at different times, so the peak of their total is less than their sum.
  std::int64_t total = 0;
  std::int64_t offloaded = 0;  ///< The part of the total that an offload policy keeps on the host.
};

struct MemoryReport {
  MemoryUse current;
  MemoryUse peak;
};

}  // namespace fsdp

#pragma once

#include <cstdint>

namespace fsdp {

/// The default for `World::set_resident_budget`, 16 MiB. Below it, a second all-gather costs more
/// than the memory is worth.
inline constexpr std::int64_t kDefaultResidentBudget = 16'777'216;

/// What `World::stats` returns: this rank's counters since it joined the world, and its memory.
struct Stats {
  /// The number of all-gathers of a unit's parameters.
  std::int64_t gathers = 0;

  /// The number of reduce-scatters of a unit's gradients.
  std::int64_t reductions = 0;

  /// The number of all-reduces of any kind. It stays 0 in a world of one rank.
  std::int64_t all_reduces = 0;

  /// How often the ranks exchanged a small message to agree on what to do next.
  std::int64_t votes = 0;

  /// The number of buffers that libfsdp took from the device's allocator.
  std::int64_t allocations = 0;

  /// How often a unit was needed whose all-gather had already started.
  std::int64_t prefetch_hits = 0;

  /// How often a unit was needed whose all-gather had not started yet.
  std::int64_t prefetch_misses = 0;

  /// How long the host waited for all-gathers. With shared memory this includes moving the data.
  /// With NCCL only a stream waits, so use a profiler to see that time.
  double gather_wait_seconds = 0;

  /// How long the host waited for reductions of gradients, measured in the same way.
  double reduction_wait_seconds = 0;

  /// How long the host spent on the messages that `votes` counts, including the wait for the
  /// slowest rank.
  double vote_seconds = 0;

  /// The total size of the outputs of all all-gathers. It stays 0 in a world of one rank.
  std::int64_t all_gather_bytes = 0;

  /// The total size of the inputs of all reduce-scatters. It stays 0 in a world of one rank.
  std::int64_t reduce_scatter_bytes = 0;

  /// The total size of the tensors in all all-reduces. It stays 0 in a world of one rank.
  std::int64_t all_reduce_bytes = 0;

  /// The bytes that this rank has sent to others in all-to-alls: gradients under a `reduce_codec`,
  /// and the matrices of `Muon`.
  std::int64_t all_to_all_bytes = 0;

  /// The memory that libfsdp holds now: shards, their gradients and its communication buffers.
  std::int64_t live_bytes = 0;

  /// The highest `live_bytes` since the last `World::reset_peak_stats`.
  std::int64_t peak_live_bytes = 0;

  /// The part of `live_bytes` that holds gathered parameters.
  std::int64_t resident_bytes = 0;

  /// The highest `resident_bytes` since the last `World::reset_peak_stats`.
  std::int64_t peak_resident_bytes = 0;
};

/// The bytes on one rank, by purpose. Activations, the modules' buffers and the temporaries of
/// operators are not counted.
struct MemoryUse {
  /// This rank's shards with their padding, and any parameters that stay whole.
  std::int64_t shards = 0;

  /// The gradients of those parameters.
  std::int64_t gradients = 0;

  /// The optimizers' state.
  std::int64_t optimizer = 0;

  /// The whole parameters of the units that are in use or prefetched.
  std::int64_t gathered = 0;

  /// Gradients that are waiting to be reduced. On the CPU it includes idle buffers kept for reuse.
  std::int64_t pool = 0;

  /// All five kinds together. They peak at different times, so the peak of the total can be less
  /// than the sum of their peaks.
  std::int64_t total = 0;

  /// The part of `total` that an offload policy keeps in host memory.
  std::int64_t offloaded = 0;
};

/// What `memory_report` returns.
struct MemoryReport {
  /// The bytes held now.
  MemoryUse current;

  /// The most bytes held since the last `World::reset_peak_stats`.
  MemoryUse peak;
};

}  // namespace fsdp

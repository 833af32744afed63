// What the engine tells of itself.

#include <fmt/format.h>

#include <iostream>

#include "runtime/engine.h"

namespace fsdp::detail {

Stats Engine::stats() {
  const std::scoped_lock lock(mutex_);
  const Ledger& ledger = memory_.ledger();
  Stats stats{.gathers = gatherer_.count(),
              .reductions = reducer_.count(),
              .votes = coordinator_.votes(),
              .allocations = ledger.allocations,
              .live_bytes = ledger.live.now(),
              .peak_live_bytes = ledger.live.peak(),
              .resident_bytes = ledger.resident.now(),
              .peak_resident_bytes = ledger.resident.peak()};
  groups_.count_into(stats);
  tracer_.count_into(stats);
  return stats;
}

MemoryReport Engine::memory_report() {
  const std::scoped_lock lock(mutex_);
  return memory_.ledger().report();
}

void Engine::reset_peak_stats() {
  const std::scoped_lock lock(mutex_);
  memory_.ledger().reset_peaks();
  memory_.ledger().resident.reset_peak();
}

std::string Engine::summary() {
  const std::scoped_lock lock(mutex_);
  return fmt::format("libfsdp, rank {}: {}", rank(), tracer_.summary());
}

void Engine::finish_trace() {
  if (!tracer_.writes_a_trace()) {
    return;
  }
  // After a failure another thread may be stuck in the engine, and the process must still end.
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) {
    tracer_.flush();
    if (rank() == 0) {
      std::cerr << summary() + "\n";
    }
  }
}

}  // namespace fsdp::detail

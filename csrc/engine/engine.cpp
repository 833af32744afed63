#include "engine/engine.h"

#include <fmt/format.h>

#include <exception>
#include <iostream>

namespace fsdp::detail {

Engine::Engine(const Connection& connection) : context_(connection, *this) {}

Engine::~Engine() {
  const ThreadRule::Guest guest;
  try {
    const Context::Lock lock(context_);
    async_queue_.finish_all();
    context_.synchronize();  // An NCCL group that goes with the engine would abort what is left.
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): nobody is left to tell.
  }
}

bool Engine::leave() noexcept {
  const ThreadRule::Guest guest;
  try {
    const BackwardPass::Entry entry(backward_);
    context_.progress().watch()->note_finished();
    agreement_.meet("exiting");
    async_queue_.finish_all();
    agreement_.release_copies(Agreement::Occasion::Reset);
    context_.progress().watch()->dismiss();
    return true;
  } catch (const std::exception&) {
    return false;  // The ranks that had more to do report why.
  }
}

void Engine::finish_trace() {
  if (!context_.tracer().writes_a_trace()) {
    return;
  }
  // After a failure another thread may be stuck in the engine, and the process must still end.
  if (const std::unique_lock lock(context_.mutex(), std::try_to_lock); lock) {
    context_.tracer().flush();
    if (rank() == 0) {
      std::cerr << summary() + "\n";
    }
  }
}

Stats Engine::stats() {
  const std::scoped_lock lock(context_.mutex());
  const MemoryCounters& counters = context_.memory().counters();
  Stats stats{.gathers = units_.gatherer().count(),
              .reductions = units_.reducer().count(),
              .votes = agreement_.coordinator().votes(),
              .allocations = counters.allocations,
              .live_bytes = counters.live.now(),
              .peak_live_bytes = counters.live.peak(),
              .resident_bytes = counters.resident.now(),
              .peak_resident_bytes = counters.resident.peak()};
  context_.groups().count_into(stats);
  context_.tracer().count_into(stats);
  return stats;
}

std::string Engine::summary() {
  const std::scoped_lock lock(context_.mutex());
  return fmt::format("libfsdp, rank {}: {}", rank(), context_.tracer().summary());
}

MemoryReport Engine::memory_report() {
  const std::scoped_lock lock(context_.mutex());
  return context_.memory().counters().report();
}

void Engine::reset_peak_stats() {
  const std::scoped_lock lock(context_.mutex());
  context_.memory().counters().reset_peaks();
}

}  // namespace fsdp::detail

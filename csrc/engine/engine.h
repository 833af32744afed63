#pragma once

#include <fsdp/stats.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "engine/async_queue.h"
#include "engine/norms_ahead.h"
#include "engine/pager.h"

namespace fsdp::detail {

/// One rank's runtime for one world. It owns the parts below, each of which is built on those
/// before it. By itself it only reports figures, and leaves the job.
class Engine final : public std::enable_shared_from_this<Engine> {
 public:
  explicit Engine(const Connection& connection);
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  [[nodiscard]] Context& context() { return context_; }
  [[nodiscard]] UnitRegistry& units() { return units_; }
  [[nodiscard]] Agreement& agreement() { return agreement_; }
  [[nodiscard]] BackwardPass& backward() { return backward_; }
  [[nodiscard]] Pager& pager() { return pager_; }
  [[nodiscard]] AsyncQueue& async_queue() { return async_queue_; }

  [[nodiscard]] int rank() const { return context_.rank(); }
  [[nodiscard]] int size() const { return context_.size(); }
  [[nodiscard]] c10::Device device() { return context_.memory().device(); }

  [[nodiscard]] Stats stats();
  [[nodiscard]] std::string summary();
  [[nodiscard]] MemoryReport memory_report();
  void reset_peak_stats();

  /// Serves the other ranks until they leave too. Returns false if they didn't all get that far.
  bool leave() noexcept;
  /// Completes the trace, if there is one, and has rank 0 print the summary.
  void finish_trace();

  /// The ranks have agreed to stop, so they leave together whatever their exit status.
  std::atomic<bool> is_stopping = false;
  /// The meeting of the last BatchNorm that was synchronized with gradients off.
  std::int64_t last_sampling_norm = -1;
  NormsAhead norms_ahead;

 private:
  Context context_;
  UnitRegistry units_{context_};
  Agreement agreement_{context_, units_};
  BackwardPass backward_{context_, units_, agreement_};
  Pager pager_{context_, units_, agreement_, backward_};
  AsyncQueue async_queue_{context_};
};

/// Held by a unit's handles and shards. When the last of them goes, the engine frees the unit.
class UnitOwner {
 public:
  UnitOwner(std::shared_ptr<Engine> engine, std::shared_ptr<Unit> unit)
      : engine_(std::move(engine)), unit_(std::move(unit)) {}
  ~UnitOwner() { engine_->units().drop(*unit_); }
  UnitOwner(const UnitOwner&) = delete;
  UnitOwner& operator=(const UnitOwner&) = delete;

  [[nodiscard]] Engine& engine() const { return *engine_; }
  [[nodiscard]] Unit& unit() const { return *unit_; }
  [[nodiscard]] const std::shared_ptr<Unit>& shared_unit() const { return unit_; }

 private:
  std::shared_ptr<Engine> engine_;
  std::shared_ptr<Unit> unit_;
};

}  // namespace fsdp::detail

#pragma once

#include <fsdp/world.h>

namespace fsdp {

/// A guard for a loop whose steps all use the same units in the same order, and make the same
/// calls. Every rank must create it, and call `end_step` after each step.
///
/// Once two steps in a row have been alike, the route is fixed. A step then takes no vote, never
/// makes the host wait for the GPU, and uses the same buffers in the same order, so it can be
/// captured in a CUDA graph. A rank whose step differs throws `CommError`, as do the others after
/// it. So end the scope before you evaluate, save or poll a `StopSignal`.
///
/// The ranks compare their updates only when the scope ends, and the destructor throws if they
/// differ. It skips this if an exception is in flight.
class FixedRoute {
 public:
  /// Enters the scope, between two steps.
  explicit FixedRoute(World world = init());
  ~FixedRoute() noexcept(false);
  FixedRoute(const FixedRoute&) = delete;
  FixedRoute& operator=(const FixedRoute&) = delete;

  /// Marks the end of a step, after the optimizer's update. It throws `UsageError` if 16 steps have
  /// gone by, and no two in a row were alike.
  void end_step();

  /// Returns whether the route is fixed. It is the same on every rank, and stays true.
  [[nodiscard]] bool is_fixed() const { return is_fixed_; }

 private:
  void close() const noexcept;

  World world_;
  int exceptions_;
  bool is_fixed_ = false;
};

}  // namespace fsdp

#pragma once

#include <fsdp/world.h>

#include <csignal>
#include <memory>
#include <vector>

namespace fsdp {

/// A guard that lets a job save before it is stopped. While it lives, the given signals don't end
/// the process. The loop calls `requested()` where it can save, so all ranks stop at the same step.
/// They should then exit with a status other than 0, or the launcher will think the job is done.
class StopSignal {
 public:
  /// Installs handlers for the signals, and the destructor restores the earlier ones. It throws
  /// `UsageError` for a signal that can't be caught.
  explicit StopSignal(const std::vector<int>& signals = {SIGTERM}, World world = init());
  ~StopSignal();
  StopSignal(const StopSignal&) = delete;
  StopSignal& operator=(const StopSignal&) = delete;

  /// Returns whether any rank has received one of the signals. Every rank must call it. It
  /// exchanges one small message, and doesn't make the host wait for the device.
  [[nodiscard]] bool requested() const;

 private:
  class Handler;

  World world_;
  std::vector<std::unique_ptr<Handler>> handlers_;
};

}  // namespace fsdp

#pragma once

#include <fsdp/world.h>

#include <csignal>
#include <memory>
#include <vector>

namespace fsdp {

/// While it lives, these signals don't end the process. The loop asks for them at a point where it
/// can save, and all ranks then stop at the same step. They should exit with a status other than 0,
/// or a launcher will take the job for finished.
class StopSignal {
 public:
  explicit StopSignal(const std::vector<int>& signals = {SIGTERM}, World world = init());
  ~StopSignal();
  StopSignal(const StopSignal&) = delete;
  StopSignal& operator=(const StopSignal&) = delete;

  /// Whether any rank has had one of them. Every rank must call it. It costs one vote, and doesn't
  /// make the host wait for the device.
  [[nodiscard]] bool requested() const;

 private:
  class Handler;

  World world_;
  std::vector<std::unique_ptr<Handler>> handlers_;
};

}  // namespace fsdp

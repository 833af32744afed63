#pragma once

#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include "compat/backends.h"

namespace fsdp::compat {

/// What the library needs of CUDA beyond c10's interface for any device.
struct Gpus {
  c10::DeviceType type = c10::kCUDA;

  /// The number of GPUs that NCCL could run on: 0 when LibTorch was built without it.
  int (*count)() = nullptr;

  /// Returns a connected group that is bound to the device.
  Backend (*create_nccl)(const GroupSpec& spec, c10::Device device) = nullptr;

  /// Whether the stream's work goes into a CUDA graph instead of running.
  bool (*is_capturing)(c10::Stream stream) = nullptr;
};

/// CMake picks nccl.cpp or no_nccl.cpp to suit the LibTorch build. The tests put a simulated device
/// in its place, before any world exists.
Gpus& gpus();

}  // namespace fsdp::compat

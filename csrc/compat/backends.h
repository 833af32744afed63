#pragma once

// Creates c10d's backends. CMake picks nccl.cpp or no_nccl.cpp to suit the LibTorch build.

#include <c10/core/Device.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <chrono>
#include <string>

namespace fsdp::compat {

using Backend = c10::intrusive_ptr<c10d::Backend>;

struct GroupSpec {
  c10::intrusive_ptr<c10d::Store> store;
  std::string name{};
  int rank = 0;
  int size = 1;
  std::chrono::milliseconds timeout{};
};

/// With `loopback`, the group listens on 127.0.0.1 alone. GLOO_SOCKET_IFNAME overrides that.
Backend create_gloo(const GroupSpec& spec, bool loopback);

/// The number of GPUs that NCCL could run on: 0 when LibTorch was built without it.
int nccl_device_count();

/// Returns a connected group that is bound to the device.
Backend create_nccl(const GroupSpec& spec, c10::Device device);

}  // namespace fsdp::compat

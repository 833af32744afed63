#pragma once

#include <c10/core/Device.h>

#include <chrono>
#include <optional>

#include "comm/bootstrap/launch_env.h"
#include "comm/transport/connection.h"

namespace fsdp::detail {

/// A GPU that has none gets the index of the calling thread's current one.
c10::Device with_index(c10::Device device);

/// Meets the job's other ranks. Without a device it takes the rank's GPU, if NCCL has one to use.
Connection connect(const Launch& launch, std::optional<c10::Device> device,
                   std::chrono::milliseconds timeout);

/// Checks the caller's own groups. Without a timeout it takes theirs.
Connection adopt_groups(Backend group, Backend control, std::optional<c10::Device> device,
                        std::optional<std::chrono::milliseconds> timeout);

}  // namespace fsdp::detail

#pragma once

#include <c10/core/Device.h>

#include <chrono>
#include <filesystem>
#include <functional>
#include <optional>
#include <vector>

#include "comm/communicators.h"
#include "comm/launch_env.h"
#include "comm/transport.h"

namespace fsdp::detail {

inline constexpr std::chrono::minutes kDefaultTimeout(10);

/// All that an engine runs on.
struct Connection {
  c10::Device device = c10::kCPU;
  Backend group;    ///< For parameters and gradients. Null for a lone CPU rank.
  Backend control;  ///< For votes. Null for a lone rank.

  /// Whether the library has made `group` and its subgroups, and so must shut them down.
  bool owns_groups = false;

  /// An NCCL group of the same ranks that only the program uses. A dead rank stalls that one too.
  GroupIfOpen programs_group{};

  /// Called on its members alone. May be empty.
  std::function<Backend(const std::vector<int>& ranks)> make_subgroup{};

  std::chrono::milliseconds timeout = kDefaultTimeout;
  std::string store_host{};  ///< Empty if it isn't known.

  std::filesystem::path trace{};  ///< A folder, or empty for no trace.

  bool stock_collectives = false;  ///< Always call the backend's own, even where we know better.
};

/// A GPU that has none gets the index of the calling thread's current one.
c10::Device with_index(c10::Device device);

/// Meets the job's other ranks. Without a device it takes the rank's GPU, if NCCL has one to use.
Connection connect(const Launch& launch, std::optional<c10::Device> device,
                   std::chrono::milliseconds timeout);

/// Checks the caller's own groups. Without a timeout it takes theirs.
Connection adopt_groups(Backend group, Backend control, std::optional<c10::Device> device,
                        std::optional<std::chrono::milliseconds> timeout);

}  // namespace fsdp::detail

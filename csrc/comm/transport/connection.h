#pragma once

#include <c10/core/Device.h>

#include <chrono>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "comm/transport/communicators.h"
#include "comm/transport/transport.h"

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

}  // namespace fsdp::detail

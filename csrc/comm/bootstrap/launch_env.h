#pragma once

// Reads a rank's place in its job from the environment that the launcher set.

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace fsdp::detail {

struct Launch {
  int rank = 0;
  int size = 1;
  int local_rank = 0;              ///< -1 if the launcher did not say.
  std::string host = "127.0.0.1";  ///< Of the store.
  std::uint16_t port = 0;
  bool agent_owns_store = false;    ///< Else rank 0 serves it.
  std::optional<int> store_socket;  ///< Already listening; `fsdp-run` hands it to rank 0.
  bool single_host = true;
  bool stock_collectives = false;  ///< FSDP_STOCK_COLLECTIVES.
  std::string backend;             ///< FSDP_BACKEND, or empty.
};

using Environment = std::function<std::optional<std::string>(const char* name)>;

/// Throws a UsageError that names any malformed or missing variable.
Launch read_launch(const Environment& environment);

// FSDP_BACKEND, or empty, and FSDP_TIMEOUT. They throw in the same way.
std::string read_backend(const Environment& environment);
std::optional<std::chrono::milliseconds> read_timeout(const Environment& environment);

}  // namespace fsdp::detail

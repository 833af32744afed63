#pragma once

// c10d's backends.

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

/// The group listens on that address alone, unless GLOO_SOCKET_IFNAME names interfaces. It is
/// connected to this rank's neighbours, and connects to any other rank when it first needs to.
Backend create_gloo(const GroupSpec& spec, const std::string& address);

/// Closes a Gloo group's connections, so that every wait on it throws. Any thread may call it.
/// Other backends are left alone.
void sever(c10d::Backend& backend) noexcept;

/// Whether a backend threw this for want of a peer.
bool is_lost_peer(const std::exception& error);

}  // namespace fsdp::compat

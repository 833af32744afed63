#pragma once

// Where a rank can be reached. Addresses are numeric, in IPv4 or IPv6.

#include <cstdint>
#include <string>

#include "support/descriptor.h"

namespace fsdp::detail {

inline constexpr const char* kLoopback = "127.0.0.1";

/// One word that is the same for processes which share a loopback interface and FSDP_HOST.
std::string network_identity();

/// An address of this host for other hosts to use: that of GLOO_SOCKET_IFNAME, or else the first
/// beyond loopback among the host name's, the one on the way to `remote`, and any interface's.
std::string outward_address(const std::string& remote);

/// These two return no descriptor on failure, and set errno.
Descriptor listen_at(const std::string& address, std::uint16_t port);
Descriptor start_connecting(const std::string& address, std::uint16_t port);

/// The socket's own port, or 0.
std::uint16_t port_of(int socket);

}  // namespace fsdp::detail

#include "comm/health/address.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <memory>

namespace fsdp::detail {
namespace {

using Addresses = std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)>;

Addresses look_up(const std::string& host, std::uint16_t port, int flags) {
  addrinfo hints{};
  hints.ai_flags = flags;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const int error = ::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
  return {error == 0 ? found : nullptr, &::freeaddrinfo};
}

// Empty for what is no address, or needs an interface's name beside it.
std::string numeric(const sockaddr* address) {
  std::array<char, NI_MAXHOST> host{};
  if (address == nullptr || (address->sa_family != AF_INET && address->sa_family != AF_INET6)) {
    return {};
  }
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  ::getnameinfo(address, size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  const std::string text = host.data();
  return text.find('%') == std::string::npos ? text : "";
}

bool leads_outward(const std::string& address) {
  return !address.empty() && !address.starts_with("127.") && address != "::1";
}

// Without a name, of the first interface that is running and leads outward.
std::string address_of_interface(const std::string& name) {
  ifaddrs* first = nullptr;
  ::getifaddrs(&first);
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> all(first, &::freeifaddrs);
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    std::string address = numeric(each->ifa_addr);
    if (name.empty() ? leads_outward(address) && (each->ifa_flags & IFF_RUNNING) != 0
                     : !address.empty() && name == each->ifa_name) {
      return address;
    }
  }
  return {};
}

// Debian gives the host name an address on loopback.
std::string address_of_host_name() {
  std::array<char, NI_MAXHOST> name{};
  ::gethostname(name.data(), name.size() - 1);
  const Addresses all = look_up(name.data(), 0, 0);
  for (const addrinfo* each = all.get(); each != nullptr; each = each->ai_next) {
    if (std::string address = numeric(each->ai_addr);
        leads_outward(address) && listen_at(address, 0)) {
      return address;
    }
  }
  return {};
}

// Connecting a datagram socket picks a route, and sends nothing.
std::string address_toward(const std::string& remote) {
  const Addresses target = look_up(remote, 1, 0);
  const Descriptor probe(target ? ::socket(target->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0) : -1);
  sockaddr_storage own{};
  auto* const generic = reinterpret_cast<sockaddr*>(&own);
  socklen_t size = sizeof own;
  const bool found = probe && ::connect(probe.get(), target->ai_addr, target->ai_addrlen) == 0 &&
                     ::getsockname(probe.get(), generic, &size) == 0;
  return found ? numeric(generic) : "";
}

Descriptor stream_socket(const Addresses& address) {
  errno = EINVAL;
  return Descriptor(
      address ? ::socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0) : -1);
}

}  // namespace

std::string network_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code error;
  const std::string network = std::filesystem::read_symlink("/proc/self/ns/net", error);
  // Clones of one virtual machine share the first two.
  std::array<char, NI_MAXHOST> name{};
  ::gethostname(name.data(), name.size() - 1);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing of ours sets a variable.
  const char* const chosen = std::getenv("FSDP_HOST");
  return std::to_string(
      std::hash<std::string>()(boot + network + name.data() + (chosen != nullptr ? chosen : "")));
}

std::string outward_address(const std::string& remote) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing of ours sets a variable.
  const char* const interfaces = std::getenv("GLOO_SOCKET_IFNAME");
  const std::string list = interfaces != nullptr ? interfaces : "";
  std::string address =
      list.empty() ? address_of_host_name() : address_of_interface(list.substr(0, list.find(',')));
  if (address.empty()) {
    address = address_toward(remote);
    address = leads_outward(address) ? address : address_of_interface("");
  }
  return address.empty() ? kLoopback : address;
}

Descriptor listen_at(const std::string& address, std::uint16_t port) {
  const Addresses place = look_up(address, port, AI_NUMERICHOST);
  Descriptor socket = stream_socket(place);
  const int on = 1;
  const bool listens = socket &&
                       ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
                       ::bind(socket.get(), place->ai_addr, place->ai_addrlen) == 0 &&
                       ::listen(socket.get(), SOMAXCONN) == 0;
  return listens ? std::move(socket) : Descriptor();
}

Descriptor start_connecting(const std::string& address, std::uint16_t port) {
  const Addresses place = look_up(address, port, AI_NUMERICHOST);
  Descriptor socket = stream_socket(place);
  const bool started = socket && (::connect(socket.get(), place->ai_addr, place->ai_addrlen) == 0 ||
                                  errno == EINPROGRESS);
  return started ? std::move(socket) : Descriptor();
}

std::uint16_t port_of(int socket) {
  sockaddr_in6 address{};  // An IPv4 address has its port in the same place.
  socklen_t size = sizeof address;
  const bool found = ::getsockname(socket, reinterpret_cast<sockaddr*>(&address), &size) == 0 &&
                     (address.sin6_family == AF_INET || address.sin6_family == AF_INET6);
  return found ? ntohs(address.sin6_port) : 0;
}

}  // namespace fsdp::detail

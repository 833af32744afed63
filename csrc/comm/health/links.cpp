#include "comm/health/links.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "comm/health/address.h"

namespace fsdp::detail {
namespace {

void poll_for(const Descriptor& poller, const Descriptor& socket) {
  epoll_event event{.events = EPOLLIN, .data = {.fd = socket.get()}};
  ::epoll_ctl(poller.get(), EPOLL_CTL_ADD, socket.get(), &event);
}

}  // namespace

Links::Links(const std::string& address, int callers)
    : poller_(::epoll_create1(EPOLL_CLOEXEC)),
      bell_(::eventfd(0, EFD_CLOEXEC)),
      listener_(callers > 0 ? listen_at(address, 0) : Descriptor()),
      callers_(callers) {
  poll_for(poller_, bell_);
  poll_for(poller_, listener_);
}

std::uint16_t Links::port() const {
  return port_of(listener_.get());
}

void Links::connect(int rank, const std::string& address, std::uint16_t port) {
  add(port != 0 ? start_connecting(address, port) : Descriptor(), rank);
}

void Links::add(Descriptor socket, int rank) {
  if (socket) {
    // A last report must leave at once, since the exit that follows may reset the connection.
    const int on = 1;
    ::setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    poll_for(poller_, socket);
    const int number = socket.get();
    links_.emplace(number, Link{.socket = std::move(socket), .rank = rank});
  }
}

void Links::send(std::span<const Report> reports, bool vital) {
  own_ = reports.front();
  for (auto& [socket, link] : links_) {
    if (link.rank >= 0) {
      send_on(link, reports, vital);
    }
  }
}

// An error is left for `receive` to find, after whatever the peer had sent.
void Links::send_on(Link& link, std::span<const Report> reports, bool vital) {
  if (vital || link.unsent.empty()) {
    link.unsent.append(reinterpret_cast<const char*>(reports.data()), reports.size_bytes());
  }
  const ssize_t sent =
      ::send(link.socket.get(), link.unsent.data(), link.unsent.size(), MSG_NOSIGNAL);
  link.unsent.erase(0, std::max<ssize_t>(sent, 0));
}

std::vector<int> Links::await(std::chrono::milliseconds patience) const {
  std::array<epoll_event, 64> events{};
  const int count =
      ::epoll_wait(poller_.get(), events.data(), events.size(), static_cast<int>(patience.count()));
  if (count < 0) {  // There is no poller, which must not make the caller spin.
    ::usleep(std::chrono::microseconds(patience).count());
  }
  std::vector<int> sockets(std::max(count, 0));
  for (std::size_t i = 0; i < sockets.size(); ++i) {
    sockets[i] = events.at(i).data.fd;
  }
  return sockets;
}

void Links::wake() const {
  ::eventfd_write(bell_.get(), 1);
}

void Links::admit(Link& link, int rank) {
  link.rank = rank;
  send_on(link, {&own_, 1}, /*vital=*/true);
  if (--callers_ == 0) {
    listener_ = Descriptor();
    std::erase_if(links_, [](const auto& entry) { return entry.second.rank < 0; });
  }
}

Links::News Links::receive(int socket, std::uint64_t token) {
  if (socket == listener_.get()) {
    Descriptor caller(::accept4(socket, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!caller && (errno == EMFILE || errno == ENFILE)) {
      listener_ = Descriptor();
    }
    add(std::move(caller), -1);
  }
  const auto found = links_.find(socket);
  if (found == links_.end()) {
    return {};
  }
  Link& link = found->second;
  std::array<char, sizeof(Report)> bytes{};
  const ssize_t count = ::recv(socket, bytes.data(), bytes.size() - link.unread.size(), 0);
  bool open = count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR));
  link.unread.append(bytes.data(), std::max<ssize_t>(count, 0));
  if (link.unread.size() == sizeof(Report)) {
    Report report;
    std::memcpy(&report, std::exchange(link.unread, {}).data(), sizeof report);
    open = report.token == token;
    if (open && link.rank < 0) {
      admit(link, report.rank);
    }
    if (open) {
      return {.report = report};
    }
  }
  if (!open) {
    const int rank = link.rank;
    ::epoll_ctl(poller_.get(), EPOLL_CTL_DEL, socket, nullptr);
    links_.erase(socket);
    if (rank >= 0) {
      return {.lost_rank = rank};
    }
  }
  return {};
}

void Links::disown() {
  listener_ = Descriptor();
  links_.clear();
}

}  // namespace fsdp::detail

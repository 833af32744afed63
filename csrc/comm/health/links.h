#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "comm/health/report.h"
#include "support/descriptor.h"

namespace fsdp::detail {

/// A TCP connection to every other rank, which carries reports. Nothing but `await` blocks, and a
/// link that can't be made is left out. The caller locks around all else.
class Links {
 public:
  /// Listens until so many ranks have connected.
  Links(const std::string& address, int callers);

  /// 0 if it isn't listening.
  [[nodiscard]] std::uint16_t port() const;

  void connect(int rank, const std::string& address, std::uint16_t port);

  /// Passes over a link that is still clogged with an earlier report, unless this one is `vital`.
  void send(const Report& own, bool vital);

  /// Returns the sockets that have news, once there are any, or after `wake`.
  [[nodiscard]] std::vector<int> await(std::chrono::milliseconds patience) const;
  void wake() const;

  struct Listener {
    std::function<void(const Report&)> heard;
    std::function<void(int rank)> lost;
  };

  /// Answers a new caller with `own`, if it has the same token.
  void receive(int socket, const Report& own, const Listener& listener);

  /// In a forked child, whose copies would keep the links open after the rank's death.
  void disown();

 private:
  struct Link {
    Descriptor socket;
    int rank = -1;  // Until a caller has named itself.
    std::string unread{};
    std::string unsent{};
  };

  void add(Descriptor socket, int rank);
  void admit(Link& link, int rank, const Report& own);
  static void send_on(Link& link, const Report& own, bool vital);

  Descriptor poller_;
  Descriptor bell_;
  Descriptor listener_;
  int callers_;
  std::map<int, Link> links_;  // By socket.
};

}  // namespace fsdp::detail

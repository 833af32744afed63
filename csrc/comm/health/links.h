#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "comm/health/report.h"
#include "support/descriptor.h"

namespace fsdp::detail {

/// A TCP connection to each neighbour, which carries reports. Nothing but `await` blocks, and a
/// link that can't be made is left out. The caller locks around all else.
class Links {
 public:
  /// Listens until so many ranks have connected.
  Links(const std::string& address, int callers);

  /// 0 if it isn't listening.
  [[nodiscard]] std::uint16_t port() const;

  void connect(int rank, const std::string& address, std::uint16_t port);

  /// This rank's own comes first. It passes over a link that is still clogged with earlier reports,
  /// unless these are `vital`.
  void send(std::span<const Report> reports, bool vital);

  /// Returns the sockets that have news, once there are any, or after `wake`.
  [[nodiscard]] std::vector<int> await(std::chrono::milliseconds patience) const;
  void wake() const;

  struct News {
    std::optional<Report> report{};
    std::optional<int> lost_rank{};
  };

  /// Drops a link whose reports lack the job's token.
  News receive(int socket, std::uint64_t token);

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
  void admit(Link& link, int rank);
  static void send_on(Link& link, std::span<const Report> reports, bool vital);

  Descriptor poller_;
  Descriptor bell_;
  Descriptor listener_;
  int callers_;
  Report own_;                 // The last that was sent, to answer a new caller with.
  std::map<int, Link> links_;  // By socket.
};

}  // namespace fsdp::detail

#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "comm/transport/control.h"

namespace fsdp::detail {

/// The ranks of one call to the state module. Every method blocks until all have called it.
class Peers {
 public:
  explicit Peers(ControlChannel channel) : channel_(std::move(channel)) {}

  [[nodiscard]] int rank() const { return channel_.rank(); }
  [[nodiscard]] int size() const { return channel_.size(); }

  /// Runs the work. If it throws anywhere, every rank throws the error of the lowest such rank.
  void together(const std::function<void()>& work);

  /// Every rank's text, by rank.
  std::vector<std::string> exchange(const std::string& own);

  /// The different texts, each with the lowest rank that has it. If there is one, only its digest
  /// travels.
  std::vector<std::pair<int, std::string>> distinct(const std::string& own);

  bool agree_on(const std::string& own);

  /// The sender's text. The other ranks' is ignored.
  std::string from(int sender, const std::string& text);

  /// See `ControlChannel::distinct`.
  std::vector<Message> distinct_messages(const Message& own);

  struct Transfer {
    bool is_sent = false;
    int peer = 0;
    at::Tensor bytes;  ///< On the CPU.
  };
  /// It blocks only for the peers named. Two ranks list what passes between them in the same order.
  void transfer(const std::vector<Transfer>& transfers);

  /// See `hosts_of`.
  std::vector<int> hosts(const std::string& view = {});

 private:
  ControlChannel channel_;
};

}  // namespace fsdp::detail

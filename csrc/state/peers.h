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

 private:
  std::vector<Message> exchange_digests(const std::string& own);

  ControlChannel channel_;
};

}  // namespace fsdp::detail

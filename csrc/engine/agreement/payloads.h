#pragma once

#include <utility>
#include <vector>

#include "comm/transport/control.h"

namespace fsdp::detail {

/// What the ranks have brought to a meeting. If all have brought the same, it is kept just once.
class Payloads {
 public:
  Payloads() = default;
  /// Either one message for all ranks, or one for each.
  explicit Payloads(std::vector<Message> messages) : messages_(std::move(messages)) {}

  [[nodiscard]] bool are_alike() const { return messages_.size() == 1; }
  [[nodiscard]] const Message& operator[](int rank) const {
    return messages_.at(are_alike() ? 0 : rank);
  }

  /// Each that any rank has brought is among these. At the end of backward, where it doesn't matter
  /// whose is whose, they are all that is known.
  [[nodiscard]] const std::vector<Message>& all() const { return messages_; }

 private:
  std::vector<Message> messages_;
};

}  // namespace fsdp::detail

#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "comm/health/watch.h"
#include "comm/transport/transport.h"

namespace fsdp::detail {

using Message = std::vector<std::int64_t>;

Message message_of(std::string_view text);
std::string text_of(const Message& message);

/// For a message of `ControlChannel::distinct` whose sender matters: puts the rank in front.
Message signed_by(int rank, Message message);
/// Takes the ranks off again. Those that are missing get an empty message.
std::vector<Message> by_rank(const std::vector<Message>& signed_messages, int size);

/// Carries the ranks' small messages on a CPU group, so that reading one never waits for a device.
/// Each call blocks the host until every rank has made it.
class ControlChannel {
 public:
  /// The backend needs `send` and `recv` for CPU tensors. It may be null for a lone rank.
  explicit ControlChannel(Backend backend, std::shared_ptr<Watch> watch = nullptr,
                          int tag = kControlTag);

  /// Another channel on the same group. With another tag, another thread may use it meanwhile.
  [[nodiscard]] ControlChannel sibling(int tag) const {
    return ControlChannel(backend_, watch_, tag);
  }

  [[nodiscard]] int rank() const { return backend_ ? backend_->getRank() : 0; }
  [[nodiscard]] int size() const { return backend_ ? backend_->getSize() : 1; }

  /// On c10d's fake group there are no other ranks, so each is taken to say what this one says.
  [[nodiscard]] bool is_fake() const { return is_fake_; }

  /// Returns the different messages among the ranks', sorted. A rank sends each of those at most
  /// once in each of log2(size) rounds, so ranks that say the same cost next to nothing.
  std::vector<Message> distinct(const Message& own);

  /// Returns every rank's message, by rank. Their lengths may differ.
  std::vector<Message> exchange(const Message& own);
  std::vector<std::string> exchange_text(const std::string& own);

  /// For contiguous CPU tensors. Only the peer need call, and the host is blocked only by the
  /// result.
  c10::intrusive_ptr<c10d::Work> send(const at::Tensor& tensor, int peer);
  c10::intrusive_ptr<c10d::Work> receive(const at::Tensor& tensor, int peer);

  /// For an error that leaves this rank out of step for good. Tells the others, and returns its
  /// cause.
  [[nodiscard]] std::string explain(const std::exception& error) const;

 private:
  std::vector<Message> gather_in_rounds(const Message& own);
  std::vector<Message> gather_at_once(const Message& own);
  Message pass_along(const Message& words, int distance);

  Backend backend_;
  std::shared_ptr<Watch> watch_;
  int tag_;
  bool gathers_;  // By the backend's own all-gather.
  bool is_fake_;
  // For a message's first packet, by the peer that it goes to or comes from. They follow the
  // longest so far, so that a steady step's messages take one packet.
  std::map<int, std::int64_t> sent_widths_;
  std::map<int, std::int64_t> received_widths_;
};

/// Each rank's host, numbered from 0 in the order of their first ranks. Every rank calls it.
/// Ranks that differ in `view` count as being on different hosts.
std::vector<int> hosts_of(ControlChannel& channel, const std::string& view = {});

}  // namespace fsdp::detail

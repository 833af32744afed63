#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "comm/health/watch.h"
#include "comm/transport/transport.h"

namespace fsdp::detail {

using Message = std::vector<std::int64_t>;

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

  /// Returns every rank's message, by rank. Their lengths may differ.
  std::vector<Message> exchange(const Message& own);
  std::vector<std::string> exchange_text(const std::string& own);

  /// For an error that leaves this rank out of step for good. Tells the others, and returns its
  /// cause.
  [[nodiscard]] std::string explain(const std::exception& error) const;

 private:
  // Each rank's row holds the length of its message and as much of it as fits.
  at::Tensor gather_rows(const Message& own, std::int64_t width);
  [[nodiscard]] int row_of(int rank) const;

  Backend backend_;
  std::shared_ptr<Watch> watch_;
  int tag_;
  bool gathers_;  // By the backend's own all-gather.
  bool is_fake_;
  // Follows the longest message seen, so that a steady step's messages take one round.
  std::int64_t width_ = 24;
};

}  // namespace fsdp::detail

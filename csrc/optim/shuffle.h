#pragma once

#include <vector>

#include "engine/meeting.h"

namespace fsdp::detail {

/// Moves tensors between pairs of ranks, in one all-to-all. Both ranks of a pair must name theirs
/// in the same order.
class Shuffle {
 public:
  explicit Shuffle(Meeting& meeting)
      : meeting_(&meeting), sent_(meeting.world().size()), targets_(meeting.world().size()) {}

  void send(int peer, at::Tensor tensor) { sent_[peer].push_back(std::move(tensor)); }
  /// The tensor has its values after `finish`.
  void receive(int peer, at::Tensor tensor) { targets_[peer].push_back(std::move(tensor)); }

  void start();
  void finish();

 private:
  Meeting* meeting_;
  std::vector<Tensors> sent_;
  std::vector<Tensors> targets_;
  at::Tensor outgoing_;
  at::Tensor incoming_;
  Pending pending_;
};

}  // namespace fsdp::detail

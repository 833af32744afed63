#pragma once

// LibTorch's `clip_grad_norm_` takes the norm of one gradient after another, and each would need a
// vote and a collective. So at the second such call in a row the ranks take the norms of all
// gradients at once, and the calls that follow need no other rank.

#include "dispatch/call/trapped_call.h"
#include "engine/meeting.h"

namespace fsdp::detail {

/// For a reduction of all of a sharded tensor. It does nothing unless that is a gradient's norm.
class GradientNorm {
 public:
  explicit GradientNorm(const TrappedCall& call);

  /// Finishes the call, if the norm was taken ahead.
  [[nodiscard]] bool finish_if_known() const;

  /// A line for the purpose of the call's meeting.
  [[nodiscard]] const char* plan() const;

  /// At that meeting, once it is unanimous. Returns whether it has finished the call.
  bool take_ahead(Meeting& meeting);

 private:
  const TrappedCall* call_;
  const Managed* gradient_ = nullptr;
  double order_ = 0;
  bool takes_all_ = false;
};

}  // namespace fsdp::detail

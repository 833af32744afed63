#pragma once

#include <fsdp/comm_hook.h>

#include <memory>
#include <vector>

#include "comm/transport.h"
#include "runtime/gradients.h"

namespace fsdp::detail {

/// One reduction of a unit's inbox, in two halves that each overlap a unit's backward: the
/// reduce-scatter or the user's hook, then the all-reduce between the mesh's copies.
class Reduction {
 public:
  /// Issues the first half. With `put_off`, the second waits for a later reduction.
  Reduction(UnitGradients& gradients, Memory& memory, bool put_off, bool in_backward);

  [[nodiscard]] const Unit& unit() const { return gradients_->unit(); }
  [[nodiscard]] bool is_put_off() const { return put_off_; }

  /// Waits for the half under way and issues the next. Returns true when all is done.
  bool advance(bool in_backward);

 private:
  void start_hooks(Memory& memory, const Tensors& segments);
  void finish_hooks();

  UnitGradients* gradients_;

  bool put_off_;
  bool second_half_ = false;
  bool in_place_ = true;  // Else `results_` lie in the staged gradients.
  Lease inbox_;
  Lease scratch_;
  std::vector<Lease> earlier_;  // Sums that were put off, and now go along.
  Tensors results_;
  Pending pending_;
  std::vector<std::unique_ptr<GradBucket>> buckets_;
  std::vector<GradFuture> futures_;
};

}  // namespace fsdp::detail

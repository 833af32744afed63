#pragma once

#include <fsdp/comm_hook.h>

#include <memory>
#include <vector>

#include "collectives/bucket.h"
#include "collectives/gradients.h"
#include "comm/transport/transport.h"

namespace fsdp::detail {

/// One reduction of a unit's gradients, in stages that each overlap a unit's backward: the
/// reduce-scatter or the user's hook, the all-reduce between the mesh's copies, and the copy to an
/// offloaded unit's host memory.
class Reduction {
 public:
  /// Issues the first stage. With `is_partial`, the others wait for a later reduction.
  Reduction(UnitGradients& gradients, Memory& memory, bool is_partial, bool in_backward);

  [[nodiscard]] Unit& unit() const { return gradients_->unit(); }
  [[nodiscard]] bool is_partial() const { return is_partial_; }

  /// Waits for the stage under way and issues the next. Returns true when all is done.
  bool advance(bool in_backward);

 private:
  void start_whole(bool in_backward);
  void start_packed(bool in_backward);
  void scatter(const Tensors& segments, std::int64_t piece_bytes);
  void unpack();
  /// What the reduction has results for, in a flat shard of that form.
  [[nodiscard]] Tensors parts_of(const Form& form, const Buffer& flat_shard) const;
  void start_hooks(const Tensors& segments);
  bool continue_hooks();
  void finish_hooks();
  bool start_all_reduce();
  void start_download();
  void deliver(bool in_backward);

  UnitGradients* gradients_;
  Memory* memory_;
  std::shared_ptr<const PackedGradients> packed_;

  bool is_partial_;
  bool scattered_ = false;
  std::shared_ptr<Buffer> staged_;  // The flat shard that becomes the `.grad`s, if there is one.
  bool direct_ = false;  // `results_` lie in that. Else in `pieces_`, or else in the input.
  Lease input_;
  Lease pieces_;  // So that the input need not outlast the first stage.
  Lease scratch_;
  Lease host_result_;  // On the host, for a result that is to be added.
  std::shared_ptr<Mark> downloaded_;
  std::vector<Lease> earlier_;  // Partial sums, which now go along.
  Tensors results_;
  Pending pending_;
  std::vector<std::unique_ptr<Bucket>> buckets_;
  std::vector<GradFuture> futures_;
};

}  // namespace fsdp::detail

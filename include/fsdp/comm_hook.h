#pragma once

// Communication hooks, which replace the reduction of a unit's gradients, for example to compress
// them. Install one with `ShardedModule::register_comm_hook`.

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>

namespace fsdp {

/// The result of a communication that may not have finished yet.
class GradFuture {
 public:
  /// Wraps a tensor that is ready, so that a hook can simply return a tensor.
  // NOLINTNEXTLINE(*-explicit-constructor): a hook may simply return a tensor.
  GradFuture(at::Tensor ready) : finish_([ready = std::move(ready)] { return ready; }) {}

  /// Wraps a function that produces the result. It runs once, when the result is needed, which at
  /// best is after the next unit's backward.
  explicit GradFuture(std::function<at::Tensor()> finish) : finish_(std::move(finish)) {}

  /// Returns the result, and consumes the future. On a GPU the current stream waits for the data.
  /// On the CPU the call blocks.
  at::Tensor wait() && { return std::exchange(finish_, nullptr)(); }

  /// Returns a future that applies `next` to this one's result, and consumes this one.
  GradFuture then(std::function<at::Tensor(const at::Tensor&)> next) && {
    return GradFuture(
        [finish = std::move(finish_), next = std::move(next)] { return next(finish()); });
  }

 private:
  std::function<at::Tensor()> finish_;
};

/// What a hook receives: this rank's gradients for the parameters of one unit that have one dtype.
/// It stays valid until the future that the hook returned has been waited for.
class GradBucket {
 public:
  virtual ~GradBucket() = default;

  /// Returns the gradients as one flat tensor, which the hook may overwrite. They are already
  /// divided, by default by the number of ranks, so their sum over the ranks is the final gradient.
  /// The tensor has one equal piece for each rank that the unit is sharded over. Padding, and
  /// gradients that this rank didn't compute, are zeros.
  [[nodiscard]] virtual const at::Tensor& gradient() const = 0;

  /// Returns the unit's name, as error messages show it.
  [[nodiscard]] virtual std::string unit() const = 0;

  /// Returns a number that identifies the bucket on every rank and at every step. A hook can use it
  /// to keep state for each bucket.
  [[nodiscard]] virtual std::int64_t index() const = 0;

  /// Returns the number of ranks whose gradients are summed.
  [[nodiscard]] virtual int world_size() const = 0;

  /// Returns this rank's piece of a tensor that is laid out like `gradient()`.
  [[nodiscard]] virtual at::Tensor own_piece(const at::Tensor& flat) const = 0;

  /// Sums a tensor that is laid out like `gradient()` over all ranks, and gives this rank's piece.
  /// Every rank must call it, and it may overwrite its argument.
  virtual GradFuture reduce_scatter(const at::Tensor& flat) = 0;

  /// Sums a tensor over all ranks. Every rank must call it, and it may overwrite its argument.
  virtual GradFuture all_reduce(const at::Tensor& tensor) = 0;

  /// Does the same as `all_reduce`, but takes the maximum of each element.
  virtual GradFuture all_reduce_max(const at::Tensor& tensor) = 0;
};

/// A hook must return this rank's piece of the sum of `gradient()` over all ranks, in any
/// floating-point dtype. It runs on every rank in the same order, even on a rank where the unit got
/// no gradient. It must communicate only through the bucket, and must not use the model. If it
/// throws or returns a wrong shape, the job fails with a `CommError`.
using CommHook = std::function<GradFuture(GradBucket&)>;

}  // namespace fsdp

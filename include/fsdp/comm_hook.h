#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>

namespace fsdp {

/// A tensor that may still be on its way.
class GradFuture {
 public:
  // NOLINTNEXTLINE(*-explicit-constructor): a hook may simply return a tensor.
  GradFuture(at::Tensor ready) : finish_([ready = std::move(ready)] { return ready; }) {}

  /// The function runs once, when the result is needed: after the next unit's backward at best.
  explicit GradFuture(std::function<at::Tensor()> finish) : finish_(std::move(finish)) {}

  /// Orders the result on the current stream. On the CPU, that blocks.
  at::Tensor wait() && { return std::exchange(finish_, nullptr)(); }

  GradFuture then(std::function<at::Tensor(const at::Tensor&)> next) && {
    return GradFuture(
        [finish = std::move(finish_), next = std::move(next)] { return next(finish()); });
  }

 private:
  std::function<at::Tensor()> finish_;
};

/// A unit's gradients of one dtype on one rank. It lives until the hook's future has been waited
/// for.
class GradBucket {
 public:
  virtual ~GradBucket() = default;

  /// Flat, and divided by the gradient divide factor already. It has one equal piece for each rank
  /// that the unit is sharded over, with zeros for padding and for gradients that this rank lacks.
  /// The hook may overwrite it.
  [[nodiscard]] virtual const at::Tensor& gradient() const = 0;

  /// The unit, as messages name it.
  [[nodiscard]] virtual std::string unit() const = 0;

  /// The same on every rank and at every step, for a hook that keeps state for each bucket.
  [[nodiscard]] virtual std::int64_t index() const = 0;

  /// The number of ranks whose gradients are summed.
  [[nodiscard]] virtual int world_size() const = 0;

  /// This rank's piece of a tensor that is laid out like `gradient()`.
  [[nodiscard]] virtual at::Tensor own_piece(const at::Tensor& flat) const = 0;

  // A hook communicates through these, with the same calls on every rank. They may overwrite their
  // argument. The first gives this rank's piece of the sum over all ranks.
  virtual GradFuture reduce_scatter(const at::Tensor& flat) = 0;
  virtual GradFuture all_reduce(const at::Tensor& tensor) = 0;
  virtual GradFuture all_reduce_max(const at::Tensor& tensor) = 0;
};

/// Returns this rank's piece of the sum of `gradient()` over all ranks, in any floating-point
/// dtype. It runs on every rank in the same order, also where the unit got no gradient. It must not
/// use the model or `fsdp::collectives`.
using CommHook = std::function<GradFuture(GradBucket&)>;

}  // namespace fsdp

#pragma once

// Collectives for your own tensors. Each leaves its input unchanged and returns a new tensor on the
// input's device. The call doesn't wait for the data: the first operator that reads the result
// does. A result that is never read is still waited for, at the latest when the program ends.
//
// Every rank must make the same calls in the same order, or all throw `UsageError`. The calls are
// ordered with libfsdp's own collectives, so they are safe even after the ranks have run different
// parts of the model. They are not differentiable, and a backward through one throws.

#include <ATen/core/Tensor.h>
#include <fsdp/world.h>

#include <cstdint>

namespace fsdp::collectives {

/// How a reduction combines the ranks' values. `Mean` doesn't take integer tensors, and `Min` and
/// `Max` don't take complex ones.
enum class ReduceOp : std::uint8_t { Sum, Mean, Min, Max };

/// Combines the ranks' tensors element by element, and returns the result on every rank. It throws
/// `UsageError` for a sharded gradient, which backward has already averaged.
at::Tensor all_reduce(const at::Tensor& tensor, ReduceOp op = ReduceOp::Sum,
                      const World& world = init());

/// Returns the ranks' tensors, concatenated along dim 0 in rank order. All must have the same
/// shape. Zero-dim tensors give a vector.
at::Tensor all_gather(const at::Tensor& tensor, const World& world = init());

/// Combines the ranks' tensors as `all_reduce` does, splits the result evenly along dim 0, and
/// returns this rank's part. It throws `UsageError` unless the number of ranks divides dim 0.
at::Tensor reduce_scatter(const at::Tensor& tensor, ReduceOp op = ReduceOp::Sum,
                          const World& world = init());

/// Returns a copy of rank `root`'s tensor. The other ranks pass one of the same shape and dtype.
at::Tensor broadcast(const at::Tensor& tensor, int root = 0, const World& world = init());

/// Waits for a collective's result and returns it. Call it before you read the result's raw
/// pointer.
at::Tensor wait(const at::Tensor& result);

/// Blocks the host until every rank has called it. While it waits, this rank still takes part in
/// the all-gathers that other ranks need.
void barrier(const World& world = init());

}  // namespace fsdp::collectives

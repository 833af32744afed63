#pragma once

// Collectives that leave their input alone and return a new tensor on its device. The result waits
// for its data when an operator first needs it, so other work can go on meanwhile. One that is
// dropped is still waited for, at the latest when the program ends.
//
// Every rank must make the same calls in the same order, or all throw. They take their turn among
// the engine's own collectives, so they are safe where ranks took different paths before them. They
// are not differentiable: a backward through one throws.

#include <ATen/core/Tensor.h>
#include <fsdp/world.h>

#include <cstdint>

namespace fsdp::collectives {

enum class ReduceOp : std::uint8_t { Sum, Mean, Min, Max };

at::Tensor all_reduce(const at::Tensor& tensor, ReduceOp op = ReduceOp::Sum,
                      const World& world = init());

/// The ranks' tensors, which have one shape, joined along dim 0. Zero-dim ones give a vector.
at::Tensor all_gather(const at::Tensor& tensor, const World& world = init());

/// This rank's share of the rows of the all-reduce. The world's size must divide dim 0.
at::Tensor reduce_scatter(const at::Tensor& tensor, ReduceOp op = ReduceOp::Sum,
                          const World& world = init());

/// The root's tensor. The other ranks pass one of the same shape and dtype.
at::Tensor broadcast(const at::Tensor& tensor, int root = 0, const World& world = init());

/// Waits now, as code must before it reads a result's raw pointer. Returns its argument.
at::Tensor wait(const at::Tensor& result);

/// An all-reduce that the host waits for.
void barrier(const World& world = init());

}  // namespace fsdp::collectives

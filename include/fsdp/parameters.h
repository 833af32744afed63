#pragma once

// For code that works directly on a sharded model's parameters and gradients.

#include <ATen/core/Tensor.h>
#include <torch/optim/optimizer.h>

#include <vector>

namespace fsdp {

/// Returns this rank's rows as a plain tensor that shares their memory. It takes a shard, its
/// gradient, or a tensor computed from them element by element, and returns a plain tensor as it
/// is. For a zero-dim tensor the result has one element on one rank, and none on the others. It
/// doesn't communicate.
///
/// If you write to a shard's rows, every rank must do so. Before a kernel writes through the raw
/// pointer, call this function again if the model has been used since the last backward.
at::Tensor local_tensor(const at::Tensor& tensor);

/// Returns the member tensor that the module computes with in place of this shard. Any other tensor
/// is returned as it is. The call doesn't communicate, but an operator on the result may gather it.
at::Tensor whole_parameter(const at::Tensor& parameter);

/// Options for `grad`.
struct GradOptions {
  /// The gradient with respect to each output. It may be left empty if the outputs are scalars.
  std::vector<at::Tensor> grad_outputs = {};

  /// Whether to keep the graph for another backward.
  bool retain_graph = false;

  /// If true, a parameter that no rank used gets an undefined gradient. If false, it is an error.
  bool allow_unused = false;
};

/// Replaces `torch::autograd::grad` for shards or member tensors. It returns what a backward would
/// add to `.grad`, which is the sharded mean over the ranks, and leaves `.grad` unchanged. Every
/// rank must call it. It throws `UsageError` for a parameter that is plain, frozen or under
/// `no_sync`.
std::vector<at::Tensor> grad(const std::vector<at::Tensor>& outputs,
                             const std::vector<at::Tensor>& parameters,
                             const GradOptions& options = {});

/// Makes an optimizer that was built before `fully_shard` train the shards. If it already has
/// state, that must be the same on every rank, and each rank keeps only its own rows of it.
void rebind_optimizer(torch::optim::Optimizer& optimizer);

}  // namespace fsdp

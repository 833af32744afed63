#pragma once

// For code that holds the entries of `parameters()`.

#include <ATen/core/Tensor.h>
#include <torch/optim/optimizer.h>

#include <vector>

namespace fsdp {

/// This rank's rows of an entry of `parameters()`, of its gradient, or of what was computed from
/// either element by element: a plain tensor that shares their memory. For a zero-dim tensor it has
/// one element on one rank, and none on the others. A plain tensor is returned as it is. It doesn't
/// communicate.
///
/// Every rank must take part in a write to a shard's rows. A kernel that writes through the raw
/// pointer must call this again if the model has been used since the last backward.
at::Tensor local_tensor(const at::Tensor& tensor);

/// The module's member tensor behind a shard, which is gathered whenever an operator needs it. Any
/// other tensor is returned as it is. It doesn't communicate.
at::Tensor whole_parameter(const at::Tensor& parameter);

struct GradOptions {
  std::vector<at::Tensor> grad_outputs = {};
  bool retain_graph = false;
  /// A parameter that no rank used gets an undefined gradient, and not an error.
  bool allow_unused = false;
};

/// `torch::autograd::grad` for shards or member tensors. Returns what a backward would add to
/// `.grad`, which is the mean over ranks and sharded alike, and leaves `.grad` alone. Every rank
/// must call it.
std::vector<at::Tensor> grad(const std::vector<at::Tensor>& outputs,
                             const std::vector<at::Tensor>& parameters,
                             const GradOptions& options = {});

/// Gives the shards to an optimizer that was built before `fully_shard`. If it has state already,
/// that must be the same on every rank, and each keeps its rows.
void rebind_optimizer(torch::optim::Optimizer& optimizer);

}  // namespace fsdp

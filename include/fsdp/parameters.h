#pragma once

// For code that holds the entries of `parameters()`.

#include <ATen/core/Tensor.h>
#include <torch/optim/optimizer.h>

#include <vector>

namespace fsdp {

/// The module's member tensor behind a shard: it has the whole shape, and is gathered when an
/// operator needs it. Any other tensor is returned as it is. It doesn't communicate.
at::Tensor whole_parameter(const at::Tensor& parameter);

struct GradOptions {
  std::vector<at::Tensor> grad_outputs = {};
  bool retain_graph = false;
  /// A parameter that no rank used gets an undefined gradient, and not an error.
  bool allow_unused = false;
};

/// `torch::autograd::grad` for shards or member tensors. Returns what a backward would add to
/// `.grad`, which is this rank's rows of the mean over ranks, and leaves `.grad` alone. Every rank
/// must call it.
std::vector<at::Tensor> grad(const std::vector<at::Tensor>& outputs,
                             const std::vector<at::Tensor>& parameters,
                             const GradOptions& options = {});

/// Gives the shards to an optimizer that was built before `fully_shard`. If it has state already,
/// that must be the same on every rank, and each keeps its rows.
void rebind_optimizer(torch::optim::Optimizer& optimizer);

}  // namespace fsdp

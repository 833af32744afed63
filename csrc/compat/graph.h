#pragma once

// Takes part of an autograd graph out, and builds it again in backward. LibTorch's hooks for saved
// tensors, which Python's checkpointing uses, take only Python functions.

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

#include "compat/autograd.h"

namespace fsdp::compat {

/// Computes the same outputs by the same operators.
using Rerun = std::function<std::vector<at::Tensor>()>;

/// Replaces the outputs by aliases whose history is one node, in place of the `nodes`. That node
/// has an edge to everything that those led to, leaves and earlier results alike, so it serves
/// `autograd::grad` and `create_graph` too.
void collapse_graph(const std::vector<at::Tensor*>& outputs, NewNodes nodes, Rerun rerun);

}  // namespace fsdp::compat

#pragma once

// Runs a graph through the dispatcher. So autograd records it, and the trap pages its weights in.

#include <memory>
#include <unordered_set>

#include "import/graph.h"

namespace fsdp::detail::importing {

struct Surroundings {
  c10::Device device;
  /// The model's parameters and buffers, which are no arguments of a checkpoint.
  std::shared_ptr<const std::unordered_set<const c10::TensorImpl*>> state;
};

Values run_graph(const Graph& graph, Values inputs, const Surroundings& surroundings);

}  // namespace fsdp::detail::importing

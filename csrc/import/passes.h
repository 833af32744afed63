#pragma once

// What is done to a graph between reading and running it, in this order.

#include <map>
#include <string>

#include "import/graph.h"

namespace fsdp::detail::importing {

using ModulesByPath = std::map<std::string, std::shared_ptr<torch::nn::Module>>;

/// Makes one `Checkpoint` node of each call of those modules, except inside another such call.
void add_checkpoints(Graph& graph, const ModulesByPath& modules);

/// Fills each node's `last_uses`.
void find_last_uses(Graph& graph);

}  // namespace fsdp::detail::importing

#pragma once

#include <fsdp/memory.h>

#include <utility>
#include <vector>

namespace fsdp::detail {

/// A parameter, and one tensor of an optimizer's state for it.
using StateTensors = std::vector<std::pair<at::Tensor, at::Tensor>>;

MemoryReport report_memory(const torch::nn::Module& module, const StateTensors& state);

}  // namespace fsdp::detail

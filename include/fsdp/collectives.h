#pragma once

#include <ATen/core/Tensor.h>
#include <fsdp/world.h>

#include <cstdint>

namespace fsdp::collectives {

enum class ReduceOp : std::uint8_t { Sum, Mean, Min, Max };

/// Combines one tensor from every rank into a new one, on the input's device. It takes its turn
/// among the engine's own collectives, so it is safe where ranks took different paths before it.
/// It is not differentiable.
at::Tensor all_reduce(const at::Tensor& tensor, ReduceOp op = ReduceOp::Sum,
                      const World& world = init());

}  // namespace fsdp::collectives

#pragma once

#include <c10/core/ScalarType.h>

#include <optional>
#include <vector>

namespace fsdp {

/// The shards, their gradients and so the optimizer keep the model's dtype. Only real
/// floating-point tensors are cast, and buffers never.
struct MixedPrecisionPolicy {
  /// What the unit is gathered in and computes in. The module's member tensors then have it.
  std::optional<at::ScalarType> param_dtype = std::nullopt;

  /// What gradients are summed in, over ranks and under `no_sync`. By default `param_dtype`.
  std::optional<at::ScalarType> reduce_dtype = std::nullopt;

  // The rest act in `fsdp::call`.

  std::optional<at::ScalarType> output_dtype = std::nullopt;

  /// Casts the arguments to `param_dtype`, except those at these positions, counted from 0.
  bool cast_forward_inputs = true;
  std::vector<int> exempt_inputs = {};
};

/// Shards and their gradients lie in host memory, so the optimizer steps on the CPU.
struct CPUOffloadPolicy {
  /// Lets the copies overlap with the device's work.
  bool pin_memory = true;
};

}  // namespace fsdp

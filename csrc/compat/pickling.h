#pragma once

#include <ATen/core/Tensor.h>

namespace fsdp::compat {

/// Calls `check` on each CPU or CUDA tensor that LibTorch is about to serialize. Call it once.
void before_pickling(void (*check)(const at::Tensor&));

}  // namespace fsdp::compat

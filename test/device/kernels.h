#pragma once

// The test device's operators.

#include <torch/library.h>

namespace fsdp::sim {

/// Makes a library that is never unregistered, since tensors outlive statics.
torch::Library* library(const char* space, c10::DispatchKey key);

/// Registers a kernel for `key` wherever ATen has one for `model`, and `key` has none yet. A
/// fallback would come only after an operator's generic kernel, which gives other bits than the
/// CPU's own.
void take_over_kernels(c10::DispatchKey model, c10::DispatchKey key, torch::CppFunction (*make)());

/// The CPU's kernels on the device's memory, and copies between the two.
void register_kernels();

/// Autocast, sparse tensors, and the operators that ATen expects of an accelerator but has no CPU
/// kernel for.
void register_accelerator_operators();

}  // namespace fsdp::sim

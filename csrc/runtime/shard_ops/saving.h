#pragma once

// LibTorch's archives read a tensor's storage directly. So while one is written, a managed storage
// shows a whole copy of itself on the host.

#include <ATen/core/Tensor.h>

namespace fsdp::detail {

/// Leaves a plain tensor alone.
void show_for_saving(const at::Tensor& tensor);

/// Frees those copies. Whatever uses or changes a managed tensor calls it first.
void end_saving();

}  // namespace fsdp::detail

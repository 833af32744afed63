#pragma once

// LibTorch's archives read a tensor's storage directly. So while one is written, a managed storage
// shows a whole copy of itself on the host.

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

namespace fsdp::detail {

/// Until `end_saving`, the managed tensor's storage shows the bytes that `copy` makes, if
/// it makes any.
void show_while_saving(const at::Tensor& tensor, c10::function_ref<at::Tensor()> copy);

/// Frees those copies. Whatever uses or changes a managed tensor calls it first.
void end_saving();

}  // namespace fsdp::detail

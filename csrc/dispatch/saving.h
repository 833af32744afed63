#pragma once

#include <ATen/core/Tensor.h>

namespace fsdp::detail {

/// Before `torch::save` reads the tensor's storage: gathers it if it is managed.
void show_for_saving(const at::Tensor& tensor);

}  // namespace fsdp::detail

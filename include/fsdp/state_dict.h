#pragma once

#include <fsdp/module_ref.h>
#include <torch/ordered_dict.h>

#include <string>

namespace fsdp {

using StateDict = torch::OrderedDict<std::string, at::Tensor>;

/// Copies of the whole parameters, and of rank 0's buffers, under the plain model's names. Every
/// rank must call it, and each gets all of them, on its device.
StateDict full_state_dict(ModuleRef module);

}  // namespace fsdp

#pragma once

// The module that stands for one of TorchScript.

#include <fsdp/load_model.h>

namespace fsdp::detail::importing {

/// Throws Malformed.
std::shared_ptr<ImportedModel> adapt_scripted(const torch::jit::Module& module);

}  // namespace fsdp::detail::importing

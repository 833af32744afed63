#pragma once

// A state dict as Python's `torch.save` writes it, such as `pytorch_model.bin`: a pickle that says
// how each tensor views a storage, and the storages' bytes. Since PyTorch 1.6 a zip archive holds
// these. Before, they followed one another.

#include "state/files/safetensors.h"

namespace fsdp::detail {

/// Where the tensors lie in a file of that kind or a safetensors file, whichever it is.
Header read_any_header(const File& file);

}  // namespace fsdp::detail

#pragma once

#include <torch/csrc/jit/api/module.h>

#include "import/model_file.h"

namespace fsdp::detail::importing {

/// As `torch::jit::load` onto the CPU, but it leaves the large parameters in the file. Throws
/// Malformed.
torch::jit::Module read_scripted(ModelFile& file);

}  // namespace fsdp::detail::importing

#pragma once

// The module that stands for a program of `torch.export`.

#include <fsdp/load_model.h>

#include "import/model_file.h"

namespace fsdp::detail::importing {

/// Throws Malformed.
std::shared_ptr<ImportedModel> load_exported(ModelFile& file, const LoadModelOptions& options);

}  // namespace fsdp::detail::importing

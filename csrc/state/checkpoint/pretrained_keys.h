#pragma once

// Matches a module's keys with those of a model folder.

#include <fsdp/pretrained.h>

#include <filesystem>

#include "state/model_state.h"
#include "state/source.h"

namespace fsdp::detail {

/// A model with a head has its base model's keys under a prefix, such as "model.". If the module
/// and the files share no key, and only one prefix makes them share some, this adds or removes it.
Rename renaming_by_prefix(const ModelState& model, const Source& source);

/// Takes the rotary tables, positions and causal masks that old files hold out of the unexpected.
void forget_stored_tables(LoadReport& report, const Source& source);

/// Throws if the report isn't empty, or without `strict`, if it shows a weight that would be wrong.
void require_loadable(const LoadReport& report, const Source& source,
                      const std::filesystem::path& path, bool strict);

/// Throws if the folder's config says that it is quantized, for a load that has failed.
void refuse_if_quantized(const std::filesystem::path& path);

}  // namespace fsdp::detail

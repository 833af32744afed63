#pragma once

// A folder of checkpoints.

#include <optional>

#include "state/files/file.h"

namespace fsdp::detail {

/// By step if all have one, and then by time. Throws for a folder that can't be read, or a damaged
/// manifest, since that checkpoint could be the latest.
std::optional<fs::path> latest_in(const fs::path& parent);

/// Of those whose names end in a digit and whose files are all there, removes all but the `count`
/// latest, the one to spare, and any that a link in the folder leads to.
void prune_checkpoints(const fs::path& parent, int count, const fs::path& spare = {});

}  // namespace fsdp::detail

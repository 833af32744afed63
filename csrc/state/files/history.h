#pragma once

// A folder of checkpoints.

#include <vector>

#include "state/files/file.h"

namespace fsdp::detail {

/// From the earliest to the latest: by step, and then by time. Throws for a damaged manifest, since
/// that checkpoint could be the latest.
std::vector<fs::path> checkpoints_in(const fs::path& parent);

/// Of those whose names end in a digit, removes all but the `count` latest and the one to spare.
void prune_checkpoints(const fs::path& parent, int count, const fs::path& spare = {});

}  // namespace fsdp::detail

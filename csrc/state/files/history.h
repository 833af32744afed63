#pragma once

// A folder of checkpoints. A *series* is those of them whose names differ only in their number:
// the step where the name shows it, and otherwise the digits that the name ends in.

#include <cstdint>
#include <optional>

#include "state/files/file.h"

namespace fsdp::detail {

/// A sequence number above those of the folder and of all checkpoints beside it.
std::int64_t next_sequence(const fs::path& folder);

/// The last that was saved with an optimizer, or if none was, the last. Throws for a folder that
/// can't be read, or a damaged manifest, since that checkpoint could be the one.
std::optional<fs::path> latest_in(const fs::path& parent);

/// Clears what killed saves and removals have left in the folder's series, as far as it can.
void clear_leftovers_of_series(const fs::path& folder, std::optional<std::int64_t> step);

/// Of the whole checkpoints in the folder's series, removes all but the `count` that were saved
/// last, the folder itself, and any that a link beside it leads to.
void prune_series(const fs::path& folder, std::optional<std::int64_t> step, int count);

/// The same for the series of the latest checkpoint that has a number.
void prune_latest_series(const fs::path& parent, int count);

}  // namespace fsdp::detail

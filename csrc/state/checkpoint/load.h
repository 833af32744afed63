#pragma once

#include <fsdp/checkpoint.h>

#include <cstdint>
#include <functional>

namespace fsdp::detail {

/// Sees what a load has found before anything changes, and may add to its missing and unexpected
/// keys. It gets the format's version, which is 0 for a folder that another library wrote.
using LoadReview = std::function<void(LoadedCheckpoint& found, std::int64_t version)>;

/// `load_checkpoint`, for a caller that keeps state of its own among the values.
LoadedCheckpoint load_reviewed(const std::filesystem::path& folder, const TrainingState& state,
                               const LoadOptions& options, const LoadReview& review);

/// The same for `load_latest_checkpoint`.
std::optional<LoadedCheckpoint> load_latest_reviewed(const std::filesystem::path& parent,
                                                     const TrainingState& state,
                                                     const LoadOptions& options,
                                                     const LoadReview& review);

}  // namespace fsdp::detail

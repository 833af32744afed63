#pragma once

#include <fsdp/module_ref.h>

#include <optional>

namespace fsdp {

struct RefreshOptions {
  /// Only this rank's copy is written. The others may pass `std::nullopt` for theirs.
  std::optional<int> rank = std::nullopt;
};

/// Writes the sharded model's whole parameters, and rank 0's buffers, into `copy`: a plain second
/// instance of the model, on any device and in any dtype of the same sort. Any thread may use the
/// copy, and a rank may use it alone, but not during this call. Every rank must call it.
void refresh_copy(std::optional<ModuleRef> copy, ModuleRef model,
                  const RefreshOptions& options = {});

}  // namespace fsdp

#pragma once

#include <fsdp/module_ref.h>

#include <optional>

namespace fsdp {

/// Options for `refresh_copy`.
struct RefreshOptions {
  /// If set, only this rank's copy is written, and the other ranks may pass `std::nullopt` as
  /// theirs.
  std::optional<int> rank = std::nullopt;
};

/// Writes a sharded model's whole parameters, and rank 0's buffers, into `copy`. That is a plain
/// second instance of the model, which may have another device or precision. Every rank must call
/// it. Between calls, any thread may use the copy without the other ranks, for example to evaluate.
void refresh_copy(std::optional<ModuleRef> copy, ModuleRef model,
                  const RefreshOptions& options = {});

}  // namespace fsdp

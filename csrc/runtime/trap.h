#pragma once

namespace fsdp::detail {

struct Managed;

/// Throws if a file of this tensor would hold a fragment.
void refuse_to_save_rows(const Managed& managed);

/// Installs the one fallback through which every operator on a handle, a shard or a shard's
/// gradient passes. Later calls do nothing.
void install_trap();

}  // namespace fsdp::detail

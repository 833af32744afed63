#pragma once

namespace fsdp::detail {

/// Installs the one fallback through which every operator on a handle or a sharded tensor passes.
/// Later calls do nothing.
void install_trap();

}  // namespace fsdp::detail

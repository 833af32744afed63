#pragma once

// For programs that mean this rank's rows.

#include "runtime/trapped_call.h"

namespace fsdp::detail {

/// Runs an operator inside a `LocalScope`.
void run_locally(TrappedCall& call);

}  // namespace fsdp::detail

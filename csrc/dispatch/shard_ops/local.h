#pragma once

// For programs that mean this rank's rows.

#include "dispatch/call/trapped_call.h"

namespace fsdp::detail {

/// Runs an operator inside a `LocalScope`.
void run_locally(TrappedCall& call);

}  // namespace fsdp::detail

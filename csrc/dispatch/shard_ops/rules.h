#pragma once

#include "dispatch/call/trapped_call.h"

namespace fsdp::detail {

/// Runs an operator that has a sharded operand, so that the program sees what one process would:
/// on this rank's rows where that is the same, and else on the whole.
void run_on_shards(TrappedCall& call);

}  // namespace fsdp::detail

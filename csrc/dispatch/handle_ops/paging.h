#pragma once

#include "dispatch/call/trapped_call.h"

namespace fsdp::detail {

/// Runs the operator on handles and plain tensors: with the handles' units resident, in stream
/// order, and so that a write reaches the shards and all copies of them.
void run_paged(const TrappedCall& call);

}  // namespace fsdp::detail

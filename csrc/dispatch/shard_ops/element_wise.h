#pragma once

#include "dispatch/call/trapped_call.h"
#include "dispatch/shard_ops/row_access.h"

namespace fsdp::detail {

/// Runs an element-wise operator on this rank's rows, and makes its results sharded. Returns false,
/// having done nothing, if its operands don't lie alike.
bool try_on_rows(TrappedCall& call);

/// What the operator does to an operand.
Touch touch_of(const TrappedCall& call, const Operand& operand);

}  // namespace fsdp::detail

#pragma once

#include "runtime/trapped_call.h"

namespace fsdp::detail {

/// For `view_as` and its like: a whole tensor takes the shape of a partial one's whole.
void use_whole_shape(const TrappedCall& call);

/// Runs an operator that has a partial operand, so that the program sees what one process would:
/// on this rank's rows where that is the same, and else on the whole.
void run_on_shards(TrappedCall& call);

}  // namespace fsdp::detail

#pragma once

#include "runtime/trapped_call.h"

namespace fsdp::detail {

/// Runs the operator with whole tensors in place of its partial operands. A shard's handle stands
/// in for it, which a rank may read alone. Anything else is gathered, so every rank must come.
void run_on_whole(TrappedCall& call);

}  // namespace fsdp::detail

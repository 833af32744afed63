#pragma once

// Reductions over all elements, such as a gradient's norm, for which each rank sends one number.

#include "dispatch/call/trapped_call.h"

namespace fsdp::detail {

/// Returns false, having done nothing, if the operator is no such reduction or some rank doesn't
/// come.
bool try_to_combine(TrappedCall& call);

}  // namespace fsdp::detail

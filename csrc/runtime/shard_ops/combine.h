#pragma once

// Reductions over all elements, such as a gradient's norm, for which each rank sends one number.

#include "runtime/trapped_call.h"

namespace fsdp::detail {

bool can_combine(const TrappedCall& call);

/// Every rank must come.
void run_combined(const TrappedCall& call);

}  // namespace fsdp::detail

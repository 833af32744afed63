#pragma once

// The shard of a slice stands for all slices, and its handle for only one. So the handle can't take
// the shard's place in an operator, as it does for other parameters.

#include "dispatch/call/trapped_call.h"

namespace fsdp::detail {

/// Where autograd records the call, it replaces each such shard by an alias whose gradient is
/// summed over the slices and goes to the handle. Returns whether there was any.
bool link_slices_to_handles(TrappedCall& call);

/// `Module::clone` would put the whole where the module's code expects a slice.
void refuse_clone_of_slice(const TrappedCall& call);

}  // namespace fsdp::detail

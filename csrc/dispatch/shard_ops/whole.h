#pragma once

#include <string_view>

#include "dispatch/call/trapped_call.h"

namespace fsdp::detail {

/// Runs the operator with whole tensors in place of its sharded operands, and keeps this rank's
/// rows of what it writes. Every rank must come to a write. One may read alone, if the others still
/// have what it reads when they next vote.
void run_on_whole(TrappedCall& call);

/// Whether it copies into a view of a shard that has no gradient. That is how `orthogonal_` stores
/// its draws, so the ranks' tensors may differ, and it counts as a write to the handle.
bool stores_draws(const TrappedCall& call);

/// A plain copy of a managed tensor, with no history, in a `LocalScope` too. `what` is the caller.
at::Tensor whole_copy(const at::Tensor& tensor, std::string_view what);

}  // namespace fsdp::detail

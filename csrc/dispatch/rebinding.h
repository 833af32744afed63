#pragma once

// What would give a parameter other memory. With the same shape and dtype, it is a write. With
// others, its unit is laid out again.

#include "dispatch/call/trapped_call.h"

namespace fsdp::detail {

/// For `set_`, a resize, or the question with which `set_data` begins.
void run_rebinding(const TrappedCall& call);

/// `set_data` for a shard. As in one process, its views keep the old values.
void assign(const at::Tensor& shard, const at::Tensor& source);

}  // namespace fsdp::detail

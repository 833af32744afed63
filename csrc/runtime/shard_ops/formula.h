#pragma once

// A forward without gradients may compute `1 + p` or `p.exp()` from a shard, and a rank may run it
// alone. So a tensor that follows from shards and numbers keeps its *formula*, and until the shards
// change, any rank gets the whole by running that on the handles.

#include <memory>

#include "runtime/trapped_call.h"

namespace fsdp::detail {

/// Whether the tensor is a shard, or has a formula that still holds.
bool follows_from_shards(const Managed& managed);

/// For an element-wise operator that has yet to run. Null if its result would have none.
std::shared_ptr<const Formula> formula_of(const TrappedCall& call);

/// The whole of a derived tensor that follows from shards, as a plain one.
at::Tensor evaluate_formula(const at::Tensor& tensor, const Managed& managed);

}  // namespace fsdp::detail

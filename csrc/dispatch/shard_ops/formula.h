#pragma once

// A forward without gradients may compute `1 + p` or `p.exp()` from a shard, and a rank may run it
// alone. So a tensor that follows from shards and numbers keeps its *formula*, and until the shards
// change, any rank gets the whole by running that on the handles. One that follows from gradients
// does too, for a rank that logs `grad.abs().max()`: the others have only the gradient to serve.

#include <memory>

#include "dispatch/call/trapped_call.h"

namespace fsdp::detail {

/// Whether the tensor has a formula that still holds.
bool has_formula(const Managed& managed);

/// Whether it is a shard, or has such a formula with no gradient in it.
bool follows_from_shards(const Managed& managed);

/// For an element-wise operator that has yet to run. Null if its result would have none.
std::shared_ptr<const Formula> formula_of(const TrappedCall& call);

using GatherWhole = at::Tensor (*)(const at::Tensor& gradient, std::string_view what);

/// A plain tensor with all that the storage of a tensor with a formula stands for.
at::Tensor evaluate_formula(const Managed& managed, GatherWhole gather);

}  // namespace fsdp::detail

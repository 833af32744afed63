#pragma once

// A parameter is mostly cut into rows. One that has too few of them, or a `shard_dim`, is cut into
// equal *blocks* instead, one a rank. Its place in a unit's buffers has the blocks end to end.

#include <fsdp/policies.h>

#include "param/outline.h"

namespace fsdp::detail {

/// Whether it is a stack of matrices with long rows, as the weights of experts are.
bool is_wide_stack(at::IntArrayRef sizes);

/// Sets `blocks`, for that many shards.
void choose_blocks(Outline& outline, int shards, const MixedPrecisionPolicy& policy, Cuts cuts);

/// What the rank with those rows of the layout has of the parameter.
Box box_of(const Outline& outline, Rows rows);

/// Whether the blocks, end to end, have the elements in another order than the parameter.
bool is_reordered(const Outline& outline);

/// A view of a tensor with the parameter's shape, with the elements in the order of the blocks.
at::Tensor in_block_order(const at::Tensor& whole, const Outline& outline);

}  // namespace fsdp::detail

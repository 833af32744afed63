#pragma once

// A unit is laid out again when a parameter gets another shape or dtype, or has left the model. The
// cuts between the ranks then move, so all that is cut like a parameter moves with them: its shard,
// its gradient and its optimizer state. The program's tensors stay the same objects.

#include "param/managed.h"

namespace fsdp::detail {

/// Gives the parameter of that shard the shape, the dtype and rank 0's values of a plain tensor.
/// The shard must have no views.
void reshape_parameter(const at::Tensor& shard, const at::Tensor& values);

/// Frees the rows of the unit's parameters that no rank has any more.
void remove_dead_parameters(const UnitOwner& owner);

}  // namespace fsdp::detail

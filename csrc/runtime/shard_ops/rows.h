#pragma once

// How a partial tensor's elements lie in the whole that one process would have.

#include "runtime/managed.h"

namespace fsdp::detail {

enum class Arrangement : std::uint8_t {
  Rows,       ///< As the shard: the whole has the parameter's shape.
  Flat,       ///< The same in one dimension.
  Scrambled,  ///< Any other view, or what was computed from one. Only the elements are known.
};

/// Ranks that took the same views give the same answer, also those with no rows.
Arrangement arrangement_of(const at::Tensor& tensor, const Managed& managed);

/// A zero-dim parameter's shard has one dimension already, so its flat form needs a mark. This
/// gives an alias with one. The tensors of other parameters are returned as they are.
at::Tensor marked_flat(const at::Tensor& tensor, const Managed& managed);

/// Whether each rank has the same rows of the two parameters.
bool is_cut_alike(const Managed& one, const Managed& other);

/// For a view or alias of a shard, the same of the handle, with the values that the shards have.
/// Undefined if there is none.
at::Tensor handle_like(const at::Tensor& tensor, const Managed& managed);

/// The same, but for the shard itself it is the module's member, which may be rounded.
at::Tensor member_like(const at::Tensor& tensor, const Managed& managed);

/// This rank's rows of a tensor with the parameter's shape.
at::Tensor own_rows_of(const at::Tensor& whole, const Managed& managed);

}  // namespace fsdp::detail

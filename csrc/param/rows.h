#pragma once

// Between a sharded tensor and this rank's rows of it.

#include "param/managed.h"

namespace fsdp::detail {

/// Whether a view has each element of its storage once, so that every rank has whole rows of it.
bool covers_storage(const at::Tensor& tensor, const Managed& managed);

/// Whether both are sharded and cover their storages, and each rank has the same elements of both.
bool lie_alike(const at::Tensor& one, const at::Tensor& other);
bool lie_alike(const at::Tensor& one, const Managed& first, const at::Tensor& other,
               const Managed& second);

/// Whether it is sharded as the parameter is: with its shape or its encoded rows, in its order, and
/// cut alike.
bool is_cut_like(const at::Tensor& tensor, const Parameter& parameter);

/// The rows of a tensor that covers its storage, or a plain tensor itself. They have the shape of
/// the parameter's rows if the tensor has its shape and order, and are flat otherwise.
at::Tensor rows_of(const at::Tensor& tensor);
at::Tensor rows_of(const at::Tensor& tensor, const Managed& managed);

/// All bytes of a managed tensor's storage, as a managed tensor.
at::Tensor storage_as_tensor(const at::Tensor& tensor);

/// This rank's rows of a tensor with the parameter's shape.
at::Tensor own_rows_of(const at::Tensor& whole, const Managed& managed);

/// A sharded copy of a plain tensor with the parameter's shape. If it `is_compared`, every rank
/// must have the same tensor.
at::Tensor sharded_copy(const at::Tensor& whole, const Managed& managed, bool is_compared = true);

/// For a shard or a view of one, the same of the handle, with the values that the shards have.
at::Tensor handle_like(const at::Tensor& tensor, const Managed& managed);

/// The same, but for the shard itself it is the module's member, which may be rounded.
at::Tensor member_like(const at::Tensor& tensor, const Managed& managed);

// For writes that pass no trap. They leave a plain tensor alone.
void set_history(const at::Tensor& tensor, std::uint64_t digest);
void extend_history(const at::Tensor& tensor, std::uint64_t digest);

}  // namespace fsdp::detail

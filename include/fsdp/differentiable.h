#pragma once

// Collectives among the ranks of a mesh that autograd can differentiate, any number of times. Every
// rank of the world must make the same calls in the same order, and run backward through them, or
// all throw `UsageError`.
//
// Each one's backward is its exact transpose. So a parameter's gradient is that of the mean of all
// ranks' losses, as it is without them, and needs no correction for the size of any axis. The
// gradient of an activation that several ranks share is only this rank's term of a sum.

#include <ATen/core/Tensor.h>
#include <fsdp/device_mesh.h>

#include <cstdint>
#include <vector>

namespace fsdp::differentiable {

/// Returns the sum of the ranks' tensors.
at::Tensor all_reduce(const at::Tensor& tensor, const DeviceMesh& mesh);

/// Returns the ranks' tensors, which must have one shape, concatenated along `dim`.
at::Tensor all_gather(const at::Tensor& tensor, const DeviceMesh& mesh, std::int64_t dim = 0);

/// Splits the sum of the ranks' tensors evenly along `dim`, and returns this rank's part.
at::Tensor reduce_scatter(const at::Tensor& tensor, const DeviceMesh& mesh, std::int64_t dim = 0);

/// What `all_to_all` returns.
struct Received {
  /// The rows that the ranks have sent to this one, in their order.
  at::Tensor tensor;

  /// How many came from each rank. Pass it to another `all_to_all` to send rows back.
  std::vector<std::int64_t> rows;
};

/// Splits the tensor along dim 0 into parts of `rows[0]`, `rows[1]` and so on, and sends each to
/// the rank with that place in the mesh. The parts may be empty.
Received all_to_all(const at::Tensor& tensor, at::IntArrayRef rows, const DeviceMesh& mesh);

}  // namespace fsdp::differentiable

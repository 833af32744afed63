#include <ATen/ops/linear.h>
#include <fsdp/differentiable.h>
#include <fsdp/parallel_layers.h>
#include <torch/nn/modules/linear.h>

namespace fsdp {

ColumnParallelLinearImpl::ColumnParallelLinearImpl(const torch::nn::LinearOptions& options,
                                                   const DeviceMesh& mesh) {
  const torch::nn::LinearImpl whole(options);
  weight = register_slice(*this, "weight", whole.weight, mesh);
  if (options.bias()) {
    bias = register_slice(*this, "bias", whole.bias, mesh);
  }
}

// NOLINTNEXTLINE(*-make-member-function-const): `Sequential` takes no const forward.
at::Tensor ColumnParallelLinearImpl::forward(const at::Tensor& input) {
  return at::linear(input, weight, bias);
}

RowParallelLinearImpl::RowParallelLinearImpl(const torch::nn::LinearOptions& options,
                                             const DeviceMesh& mesh)
    : mesh_(mesh) {
  const torch::nn::LinearImpl whole(options);
  weight = register_slice(*this, "weight", whole.weight, mesh, /*dim=*/1);
  if (options.bias()) {
    bias = register_parameter("bias", whole.bias);
  }
}

at::Tensor RowParallelLinearImpl::forward(const at::Tensor& input) {
  const at::Tensor sum = differentiable::all_reduce(at::linear(input, weight), mesh_);
  return bias.defined() ? sum.add(bias.to(sum.scalar_type())) : sum;
}

}  // namespace fsdp

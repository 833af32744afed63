#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include <tuple>

#include "device/kernels.h"

namespace fsdp::sim {
namespace {

using at::Tensor;
using Bias = std::optional<Tensor>;

Tensor biased(const Tensor& gates, const Bias& bias) {
  return bias && bias->defined() ? gates + *bias : gates;
}

// The last result of each cell is a workspace for the fused backward, which autograd replaces.
std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& from_input, const Tensor& from_hidden,
                                             const Tensor& cell, const Bias& input_bias,
                                             const Bias& hidden_bias) {
  const auto gates =
      (biased(from_input, input_bias) + biased(from_hidden, hidden_bias)).chunk(4, 1);
  const Tensor next = (gates[1].sigmoid() * cell) + (gates[0].sigmoid() * gates[2].tanh());
  return {gates[3].sigmoid() * next.tanh(), next, {}};
}

std::tuple<Tensor, Tensor> gru_cell(const Tensor& from_input, const Tensor& from_hidden,
                                    const Tensor& hidden, const Bias& input_bias,
                                    const Bias& hidden_bias) {
  const auto input = biased(from_input, input_bias).chunk(3, 1);
  const auto state = biased(from_hidden, hidden_bias).chunk(3, 1);
  const Tensor candidate = (input[2] + ((input[0] + state[0]).sigmoid() * state[2])).tanh();
  return {candidate + ((input[1] + state[1]).sigmoid() * (hidden - candidate)), {}};
}

// As on CUDA, `set_data` may move a dense tensor between host and device.
bool is_compatible(const Tensor& self, const Tensor& from) {
  return self.layout() == from.layout() && !self.is_meta() && !from.is_meta();
}

// Most of the CPU's sparse kernels only call dense operators on the indices and the values.
void run_sparse(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::SparseCPU), stack);
}

Tensor& add_sparse(const Tensor& self, const Tensor& other, const at::Scalar& alpha, Tensor& out) {
  const Tensor sum = self.cpu().add(other.cpu(), alpha).to(self.device());
  (out.is_sparse() ? out : out.resize_as_(sum)).copy_(sum);
  return out;
}

}  // namespace

void register_accelerator_operators() {
  using Key = c10::DispatchKey;
  for (const Key key : {Key::AutogradPrivateUse1, Key::PrivateUse1}) {
    library("aten", key)
        ->impl("_thnn_fused_lstm_cell", &lstm_cell)
        .impl("_thnn_fused_gru_cell", &gru_cell)
        .impl("_has_compatible_shallow_copy_type", &is_compatible);
  }

  library("aten", Key::SparsePrivateUse1)->impl("add.out", &add_sparse);
  take_over_kernels(Key::SparseCPU, Key::SparsePrivateUse1,
                    [] { return torch::CppFunction::makeFromBoxedFunction<&run_sparse>(); });

  // The operators of CUDA's lists that the tests' models use.
  library("_", Key::AutocastPrivateUse1)->fallback(torch::CppFunction::makeFallthrough());
  torch::Library& m = *library("aten", Key::AutocastPrivateUse1);
  KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(matmul, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(mm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(addmm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(bmm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(layer_norm, fp32)
  KERNEL_PRIVATEUSEONE(mse_loss, fp32)
}

}  // namespace fsdp::sim

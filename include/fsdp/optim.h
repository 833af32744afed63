#pragma once

// Optimizers that know of shards. They take a list of parameters or of groups, and their options,
// as LibTorch's do. They also take plain parameters, and checkpoints save their state.

#include <fsdp/detail/own_optimizer.h>
#include <torch/optim/adamw.h>

namespace fsdp::optim {

/// LibTorch's own options for AdamW.
using torch::optim::AdamWOptions;

/// A faster replacement for `torch::optim::AdamW`, with the same constructors, options, state and
/// checkpoints. Its results differ only by rounding. It also takes plain parameters.
class AdamW : public torch::optim::AdamW {
 public:
  using torch::optim::AdamW::AdamW;

  /// Updates the parameters with one call of ATen's fused kernel for each parameter group.
  at::Tensor step(LossClosure closure = nullptr) override;
};

/// Options for `AdamW8bit`. Each has a getter and a setter, as in `AdamW8bitOptions(1e-3).eps(0)`.
struct AdamW8bitOptions : detail::OwnOptions<AdamW8bitOptions> {
  /// Takes the learning rate.
  AdamW8bitOptions(double lr = 1e-3) : lr_(lr) {}  // NOLINT(*-explicit-constructor): as LibTorch's.

  /// Internal: a macro's argument can't have a comma.
  using Betas = std::tuple<double, double>;
  /// The learning rate.
  TORCH_ARG(double, lr);
  /// How much of each moment a step keeps.
  TORCH_ARG(Betas, betas) = Betas(0.9, 0.999);
  /// What is added to the root of the second moment.
  TORCH_ARG(double, eps) = 1e-8;
  /// The decoupled weight decay.
  TORCH_ARG(double, weight_decay) = 1e-2;

 public:
  /// Internal: it lists the options for checkpoints.
  Fields fields();
};

/// AdamW with a byte for each element of each moment, and a scale for each 256 elements of a row.
/// Vectors, and matrices with rows of under 64 elements, keep their moments in their own dtype.
class AdamW8bit : public detail::OwnOptimizer<AdamW8bitOptions> {
 public:
  using OwnOptimizer::OwnOptimizer;

  /// Updates the parameters. It doesn't communicate.
  at::Tensor step(LossClosure closure = nullptr) override;
};

/// Options for `Muon`. The defaults are those of `torch.optim.Muon`.
struct MuonOptions : detail::OwnOptions<MuonOptions> {
  /// Takes the learning rate.
  MuonOptions(double lr = 1e-3) : lr_(lr) {}  // NOLINT(*-explicit-constructor): as LibTorch's.

  /// The learning rate. For a tall matrix it is multiplied by the root of rows over columns.
  TORCH_ARG(double, lr);
  /// The decoupled weight decay.
  TORCH_ARG(double, weight_decay) = 0.1;
  /// How much of the momentum a step keeps.
  TORCH_ARG(double, momentum) = 0.95;
  /// Whether the momentum is Nesterov's.
  TORCH_ARG(bool, nesterov) = true;
  /// The least norm that an update is divided by.
  TORCH_ARG(double, eps) = 1e-7;
  /// The number of Newton-Schulz iterations.
  TORCH_ARG(std::int64_t, ns_steps) = 5;
  /// Whether the learning rate is scaled for updates as large as AdamW's instead.
  TORCH_ARG(bool, match_rms_adamw) = false;
  /// Whether the updates are sent and orthogonalized in bf16, or else in the parameter's dtype.
  TORCH_ARG(bool, bfloat16) = true;

 public:
  /// Internal: it lists the options for checkpoints.
  Fields fields();
};

/// Momentum whose updates are orthogonalized. It takes matrices, and stacks of them such as
/// experts. Give all other parameters to another optimizer.
class Muon : public detail::OwnOptimizer<MuonOptions> {
 public:
  using OwnOptimizer::OwnOptimizer;

  /// Updates the parameters. Every rank must call it. One rank of the job orthogonalizes each
  /// matrix, and only the rows that it lacks are sent.
  at::Tensor step(LossClosure closure = nullptr) override;
};

/// Options for `Adafactor`. The defaults are those of `torch.optim.Adafactor`.
struct AdafactorOptions : detail::OwnOptions<AdafactorOptions> {
  /// Takes the learning rate.
  AdafactorOptions(double lr = 1e-2) : lr_(lr) {}  // NOLINT(*-explicit-constructor): as LibTorch's.

  /// The largest step, relative to the parameter's root mean square.
  TORCH_ARG(double, lr);
  /// A step's weight in the second moment is its number to this power.
  TORCH_ARG(double, beta2_decay) = -0.8;
  /// The least root of the second moment. If negative, it is the epsilon of the parameter's dtype.
  TORCH_ARG(double, eps1) = -1;
  /// The least root mean square that a parameter counts as having.
  TORCH_ARG(double, eps2) = 1e-3;
  /// The root mean square that an update is clipped to.
  TORCH_ARG(double, d) = 1;
  /// The decoupled weight decay.
  TORCH_ARG(double, weight_decay) = 0;
  /// Whether it climbs the gradient.
  TORCH_ARG(bool, maximize) = false;

 public:
  /// Internal: it lists the options for checkpoints.
  Fields fields();
};

/// The algorithm of `torch.optim.Adafactor`, whose second moment is a row and a column for each
/// matrix. Every rank keeps those two whole.
class Adafactor : public detail::OwnOptimizer<AdafactorOptions> {
 public:
  using OwnOptimizer::OwnOptimizer;

  /// Updates the parameters. Every rank must call it. It sends only the factors and two norms, in
  /// two all-reduces for each group.
  at::Tensor step(LossClosure closure = nullptr) override;
};

}  // namespace fsdp::optim

namespace fsdp {

/// `optim::Muon` under a shorter name.
using optim::Muon;
/// `optim::MuonOptions` under a shorter name.
using optim::MuonOptions;

}  // namespace fsdp

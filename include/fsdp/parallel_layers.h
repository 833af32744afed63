#pragma once

// Building blocks for tensor and expert parallelism. They use only the public interface. On a mesh
// of one rank they compute what a plain layer would.

#include <fsdp/device_mesh.h>
#include <torch/nn/module.h>
#include <torch/nn/options/linear.h>
#include <torch/nn/pimpl.h>

#include <cstdint>
#include <vector>

namespace fsdp {

/// A linear layer whose outputs are split among the ranks of a mesh, which must all give it the
/// same input. It has the names and the initial weights of `torch::nn::Linear`. Hold it as a
/// `ColumnParallelLinear`.
class ColumnParallelLinearImpl : public torch::nn::Module {
 public:
  /// The options have the whole sizes. The mesh's size must divide `out_features`.
  ColumnParallelLinearImpl(const torch::nn::LinearOptions& options, const DeviceMesh& mesh);

  /// Returns this rank's part of the last dimension. It doesn't communicate along the mesh.
  at::Tensor forward(const at::Tensor& input);

  /// This rank's rows of the weight.
  at::Tensor weight;

  /// This rank's part of the bias, if there is one.
  at::Tensor bias;
};

TORCH_MODULE(ColumnParallelLinear);

/// A linear layer whose inputs are split among the ranks of a mesh, as a `ColumnParallelLinear`
/// leaves them. It has the names and the initial weights of `torch::nn::Linear`. Hold it as a
/// `RowParallelLinear`.
class RowParallelLinearImpl : public torch::nn::Module {
 public:
  /// The options have the whole sizes. The mesh's size must divide `in_features`.
  RowParallelLinearImpl(const torch::nn::LinearOptions& options, const DeviceMesh& mesh);

  /// Returns the whole output on every rank, after an all-reduce along the mesh.
  at::Tensor forward(const at::Tensor& input);

  /// This rank's columns of the weight.
  at::Tensor weight;

  /// The whole bias, if there is one.
  at::Tensor bias;

 private:
  DeviceMesh mesh_;
};

TORCH_MODULE(RowParallelLinear);

/// Takes tokens to the ranks that have their experts, and the experts' outputs back. The ranks of
/// the mesh have equally many experts each, in order, as `register_slice` gives them. Every rank of
/// the world must make one and call `combine`, even if it has no tokens or gets none.
class TokenDispatch {
 public:
  /// Sends each row of `tokens` to the experts in its row of `choices`, which has the shape
  /// [tokens] or [tokens, k] and numbers from 0 to `experts - 1`. The host waits for `choices`.
  TokenDispatch(const at::Tensor& tokens, const at::Tensor& choices, std::int64_t experts,
                const DeviceMesh& mesh);

  /// Returns the tokens for this rank's experts, sorted by expert.
  [[nodiscard]] const at::Tensor& tokens() const { return tokens_; }

  /// Returns how many of them are for each of this rank's experts.
  [[nodiscard]] const std::vector<std::int64_t>& counts() const { return counts_; }

  /// Takes an output for each row of `tokens()`, and returns those for this rank's own tokens. The
  /// result has the dimensions of `choices`, and then those of one output.
  [[nodiscard]] at::Tensor combine(const at::Tensor& outputs) const;

 private:
  DeviceMesh mesh_;
  std::vector<std::int64_t> choices_shape_;
  at::Tensor sent_order_;
  at::Tensor received_order_;
  std::vector<std::int64_t> received_rows_;
  std::vector<std::int64_t> counts_;
  at::Tensor tokens_;
};

}  // namespace fsdp

#pragma once

// A byte-level GPT in which a mixture of experts takes the place of each MLP.

#include <fsdp/device_mesh.h>

#include "gpt/model.h"

namespace moe {

struct Config : gpt::Config {
  std::int64_t experts = 0;
  std::int64_t top_k = 0;
};

/// This rank has a slice of the experts, which are stacked along dim 0.
struct Experts : torch::nn::Module {
  Experts(const Config& config, const fsdp::DeviceMesh& mesh);

  /// From tokens [count, width] to the same shape.
  torch::Tensor forward(const torch::Tensor& tokens);

  Config config;
  fsdp::DeviceMesh mesh;
  torch::nn::Linear router;
  torch::Tensor up;
  torch::Tensor down;

  // Of the last forward, for this rank's tokens.
  torch::Tensor load;       ///< The share of them that went to each expert.
  torch::Tensor imbalance;  ///< A loss that is 1 when the router favours no expert.
};

struct Block : torch::nn::Module {
  Block(const Config& config, const fsdp::DeviceMesh& mesh);

  torch::Tensor forward(const torch::Tensor& x);

  torch::nn::LayerNorm attention_norm;
  torch::nn::Linear qkv;
  torch::nn::Linear projection;
  torch::nn::LayerNorm experts_norm;
  std::shared_ptr<Experts> experts;
};

struct Gpt : torch::nn::Module {
  /// The experts are split among the ranks of `mesh`.
  Gpt(const Config& config, const fsdp::DeviceMesh& mesh);

  /// The mean loss of predicting each byte of `windows` from those before it, in nats.
  torch::Tensor loss(const torch::Tensor& windows);

  torch::nn::Embedding tokens;
  torch::nn::Embedding positions;
  std::vector<std::shared_ptr<Block>> blocks;
  torch::nn::LayerNorm norm;
  torch::nn::Linear head;
};

}  // namespace moe

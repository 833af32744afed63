#pragma once

// A byte-level GPT in plain LibTorch. It knows nothing of sharding.

#include <torch/nn/module.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <cstdint>
#include <memory>
#include <vector>

namespace gpt {

inline constexpr std::int64_t kVocabulary = 256;
inline constexpr std::int64_t kHeadSize = 32;

struct Config {
  std::int64_t width = 0;  ///< A multiple of kHeadSize.
  std::int64_t blocks = 0;
  std::int64_t context = 0;
};

/// Causal attention, from [batch, time, 3 * width] to [batch, time, width].
torch::Tensor attend(const torch::Tensor& qkv);

struct Block : torch::nn::Module {
  explicit Block(std::int64_t width);

  torch::Tensor forward(const torch::Tensor& x);

  torch::nn::LayerNorm attention_norm;
  torch::nn::Linear qkv;
  torch::nn::Linear projection;
  torch::nn::LayerNorm mlp_norm;
  torch::nn::Linear up;
  torch::nn::Linear down;
};

struct Gpt : torch::nn::Module {
  explicit Gpt(const Config& config);

  /// Draws the weights anew from the default generator.
  void initialize();

  /// From bytes [batch, time] to logits [batch, time, kVocabulary].
  torch::Tensor forward(const torch::Tensor& bytes);

  /// The mean loss of predicting each byte of `windows` from those before it, in nats.
  torch::Tensor loss(const torch::Tensor& windows);

  torch::nn::Embedding tokens;
  torch::nn::Embedding positions;
  std::vector<std::shared_ptr<Block>> blocks;
  torch::nn::LayerNorm norm;
  torch::nn::Linear head;
};

}  // namespace gpt

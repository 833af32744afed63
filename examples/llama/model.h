#pragma once

// A Llama with the parameter names of `transformers`.

#include <torch/nn/module.h>
#include <torch/nn/modules/embedding.h>

#include <memory>
#include <vector>

#include "llama/adapters.h"
#include "llama/config.h"

namespace llama {

struct RmsNorm : torch::nn::Module {
  explicit RmsNorm(const Config& config);
  [[nodiscard]] torch::Tensor forward(const torch::Tensor& x) const;

  double epsilon;
  torch::Tensor weight;
};

class Layer : public torch::nn::Module {
 public:
  Layer(const Config& config, std::int64_t lora);

  /// `rotation` holds cosines and sines, in fp32 whatever `x` is.
  torch::Tensor forward(const torch::Tensor& x, const torch::Tensor& rotation);

 private:
  torch::Tensor attend(const torch::Tensor& x, const torch::Tensor& rotation);

  Config config_;
  std::shared_ptr<RmsNorm> before_attention_;
  Projection query_{nullptr}, key_{nullptr}, value_{nullptr}, output_{nullptr};
  std::shared_ptr<RmsNorm> before_mlp_;
  Projection gate_{nullptr}, up_{nullptr}, down_{nullptr};
};

class Llama : public torch::nn::Module {
 public:
  /// With `recompute`, backward runs each layer again in place of keeping its activations.
  /// With a `lora` rank, only adapters train.
  Llama(const Config& config, bool recompute, std::int64_t lora = 0);

  /// From tokens to the logits of those that follow, in fp32.
  torch::Tensor forward(const torch::Tensor& tokens);

 private:
  bool recompute_;
  torch::Tensor frequencies_;  // No buffer, since the files don't have it.
  torch::nn::Embedding embedding_{nullptr};
  std::vector<std::shared_ptr<Layer>> layers_;
  std::shared_ptr<RmsNorm> norm_;
  torch::Tensor head_;
};

}  // namespace llama

#include "gpt/model.h"

#include <torch/nn/modules/container/modulelist.h>
#include <torch/utils.h>

namespace gpt {

namespace nn = torch::nn;

torch::Tensor attend(const torch::Tensor& qkv) {
  const auto heads =
      qkv.view({qkv.size(0), qkv.size(1), 3, -1, kHeadSize}).permute({2, 0, 3, 1, 4}).unbind();
  const torch::Tensor mixed = torch::scaled_dot_product_attention(
      heads[0], heads[1], heads[2], /*attn_mask=*/{}, /*dropout_p=*/0, /*is_causal=*/true);
  return mixed.transpose(1, 2).flatten(2);
}

Block::Block(std::int64_t width)
    : attention_norm(
          register_module("attention_norm", nn::LayerNorm(nn::LayerNormOptions({width})))),
      qkv(register_module("qkv", nn::Linear(width, 3 * width))),
      projection(register_module("projection", nn::Linear(width, width))),
      mlp_norm(register_module("mlp_norm", nn::LayerNorm(nn::LayerNormOptions({width})))),
      up(register_module("up", nn::Linear(width, 4 * width))),
      down(register_module("down", nn::Linear(4 * width, width))) {}

torch::Tensor Block::forward(const torch::Tensor& x) {
  const torch::Tensor y = x + projection(attend(qkv(attention_norm(x))));
  return y + down(torch::gelu(up(mlp_norm(y))));
}

Gpt::Gpt(const Config& config)
    : tokens(register_module("tokens", nn::Embedding(kVocabulary, config.width))),
      positions(register_module("positions", nn::Embedding(config.context, config.width))),
      norm(nn::LayerNormOptions({config.width})),
      head(nn::LinearOptions(config.width, kVocabulary).bias(false)) {
  const auto list = register_module("blocks", nn::ModuleList());
  for (std::int64_t i = 0; i < config.blocks; ++i) {
    blocks.push_back(std::make_shared<Block>(config.width));
    list->push_back(blocks.back());
  }
  register_module("norm", norm);
  register_module("head", head);
  initialize();
}

void Gpt::initialize() {
  const torch::NoGradGuard no_grad;
  for (const auto& parameter : named_parameters()) {
    if (parameter->dim() >= 2) {
      parameter->normal_(0, 0.02);
    } else if (parameter.key().ends_with("bias")) {
      parameter->zero_();
    }
  }
}

torch::Tensor Gpt::forward(const torch::Tensor& bytes) {
  torch::Tensor x = tokens(bytes) + positions(torch::arange(bytes.size(1), bytes.options()));
  for (const auto& block : blocks) {
    x = block->forward(x);
  }
  return head(norm(x));
}

torch::Tensor Gpt::loss(const torch::Tensor& windows) {
  const torch::Tensor logits = forward(windows.slice(1, 0, -1));
  return torch::cross_entropy_loss(logits.flatten(0, 1), windows.slice(1, 1).flatten());
}

}  // namespace gpt

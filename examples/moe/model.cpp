#include "moe/model.h"

#include <fsdp/parallel_layers.h>
#include <torch/nn/modules/container/modulelist.h>

#include <cmath>

namespace moe {
namespace {

namespace nn = torch::nn;

// Every rank draws all experts, so that the weights don't depend on the mesh.
torch::Tensor draw_experts(const Config& config, std::int64_t inputs, std::int64_t outputs) {
  return torch::randn({config.experts, inputs, outputs}) / std::sqrt(3 * inputs);
}

nn::LayerNorm make_norm(const Config& config) {
  return nn::LayerNorm(nn::LayerNormOptions({config.width}));
}

}  // namespace

Experts::Experts(const Config& config, const fsdp::DeviceMesh& mesh)
    : config(config),
      mesh(mesh),
      router(register_module("router", nn::Linear(config.width, config.experts))),
      up(fsdp::register_slice(*this, "up", draw_experts(config, config.width, 2 * config.width),
                              mesh)),
      down(fsdp::register_slice(*this, "down", draw_experts(config, 2 * config.width, config.width),
                                mesh)) {}

torch::Tensor Experts::forward(const torch::Tensor& tokens) {
  const torch::Tensor odds = router(tokens).softmax(1);
  const auto [weights, choices] = odds.topk(config.top_k);
  load = torch::zeros_like(odds).scatter_(1, choices, 1).mean(0) / config.top_k;
  imbalance = load.dot(odds.mean(0)) * config.experts;

  const fsdp::TokenDispatch dispatch(tokens, choices, config.experts, mesh);
  std::vector<torch::Tensor> rows = dispatch.tokens().split_with_sizes(dispatch.counts());
  const std::vector<torch::Tensor> ups = up.unbind();
  const std::vector<torch::Tensor> downs = down.unbind();
  for (std::size_t expert = 0; expert < rows.size(); ++expert) {
    rows[expert] = torch::gelu(rows[expert].mm(ups[expert])).mm(downs[expert]);
  }
  return (dispatch.combine(torch::cat(rows)) * weights.unsqueeze(2)).sum(1);
}

Block::Block(const Config& config, const fsdp::DeviceMesh& mesh)
    : attention_norm(register_module("attention_norm", make_norm(config))),
      qkv(register_module("qkv", nn::Linear(config.width, 3 * config.width))),
      projection(register_module("projection", nn::Linear(config.width, config.width))),
      experts_norm(register_module("experts_norm", make_norm(config))),
      experts(register_module("experts", std::make_shared<Experts>(config, mesh))) {}

torch::Tensor Block::forward(const torch::Tensor& x) {
  const torch::Tensor y = x + projection(gpt::attend(qkv(attention_norm(x))));
  return y + experts->forward(experts_norm(y).flatten(0, 1)).view_as(y);
}

Gpt::Gpt(const Config& config, const fsdp::DeviceMesh& mesh)
    : tokens(register_module("tokens", nn::Embedding(gpt::kVocabulary, config.width))),
      positions(register_module("positions", nn::Embedding(config.context, config.width))),
      norm(register_module("norm", make_norm(config))),
      head(register_module("head", nn::Linear(config.width, gpt::kVocabulary))) {
  const auto list = register_module("blocks", nn::ModuleList());
  for (std::int64_t i = 0; i < config.blocks; ++i) {
    list->push_back(blocks.emplace_back(std::make_shared<Block>(config, mesh)));
  }
}

torch::Tensor Gpt::loss(const torch::Tensor& windows) {
  const torch::Tensor bytes = windows.slice(1, 0, -1);
  torch::Tensor x = tokens(bytes) + positions(torch::arange(bytes.size(1), bytes.options()));
  for (const auto& block : blocks) {
    x = block->forward(x);
  }
  return torch::cross_entropy_loss(head(norm(x)).flatten(0, 1), windows.slice(1, 1).flatten());
}

}  // namespace moe

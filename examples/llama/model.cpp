#include "llama/model.h"

#include <fsdp/activation_checkpoint.h>
#include <torch/utils.h>

#include <numbers>
#include <string>

namespace llama {
namespace {

namespace nn = torch::nn;

std::shared_ptr<nn::Module> add_group(nn::Module& parent, const std::string& name) {
  return parent.register_module(name, std::make_shared<nn::Module>("Group"));
}

torch::Tensor rotary_frequencies(const Config& config) {
  const torch::Tensor exponents =
      torch::arange(0, config.head_width, 2, torch::kFloat) / config.head_width;
  const torch::Tensor plain = torch::pow(config.rope_theta, exponents).reciprocal();
  const RopeScaling& scaling = config.rope_scaling;
  if (!scaling.original_context) {
    return plain / scaling.factor;
  }
  const torch::Tensor turns = plain * *scaling.original_context / (2 * std::numbers::pi);
  const torch::Tensor kept = ((turns - scaling.low_frequency_factor) /
                              (scaling.high_frequency_factor - scaling.low_frequency_factor))
                                 .clamp(0, 1);
  return torch::lerp(plain / scaling.factor, plain, kept);
}

torch::Tensor rotated(const torch::Tensor& heads, const torch::Tensor& rotation) {
  const std::vector<torch::Tensor> halves = heads.chunk(2, -1);
  const torch::Tensor turned = torch::cat({-halves[1], halves[0]}, -1);
  return (heads * rotation[0] + turned * rotation[1]).type_as(heads);
}

}  // namespace

RmsNorm::RmsNorm(const Config& config)
    : epsilon(config.norm_epsilon),
      weight(register_parameter("weight", torch::ones({config.width}))) {}

torch::Tensor RmsNorm::forward(const torch::Tensor& x) const {
  const torch::Tensor wide = x.to(torch::kFloat);
  return weight * (wide * (wide.square().mean(-1, /*keepdim=*/true) + epsilon).rsqrt()).type_as(x);
}

Layer::Layer(const Config& config, std::int64_t lora) : config_(config) {
  const auto add_linear = [&](nn::Module& parent, const std::string& name, std::int64_t in,
                              std::int64_t out, bool bias) {
    return parent.register_module(name, Projection(nn::LinearOptions(in, out).bias(bias), lora));
  };
  const std::int64_t all_heads = config.heads * config.head_width;
  const std::int64_t shared_heads = config.key_value_heads * config.head_width;
  before_attention_ = register_module("input_layernorm", std::make_shared<RmsNorm>(config));
  const auto attention = add_group(*this, "self_attn");
  query_ = add_linear(*attention, "q_proj", config.width, all_heads, config.qkv_bias);
  key_ = add_linear(*attention, "k_proj", config.width, shared_heads, config.qkv_bias);
  value_ = add_linear(*attention, "v_proj", config.width, shared_heads, config.qkv_bias);
  output_ = add_linear(*attention, "o_proj", all_heads, config.width, config.output_bias);
  before_mlp_ = register_module("post_attention_layernorm", std::make_shared<RmsNorm>(config));
  const auto mlp = add_group(*this, "mlp");
  gate_ = add_linear(*mlp, "gate_proj", config.width, config.hidden_width, config.mlp_bias);
  up_ = add_linear(*mlp, "up_proj", config.width, config.hidden_width, config.mlp_bias);
  down_ = add_linear(*mlp, "down_proj", config.hidden_width, config.width, config.mlp_bias);
}

torch::Tensor Layer::attend(const torch::Tensor& x, const torch::Tensor& rotation) {
  const auto heads = [&](Projection& projection) {
    return projection(x).unflatten(-1, {-1, config_.head_width}).transpose(1, 2);
  };
  const torch::Tensor mixed = torch::scaled_dot_product_attention(
      rotated(heads(query_), rotation), rotated(heads(key_), rotation), heads(value_),
      /*attn_mask=*/{}, is_training() ? config_.attention_dropout : 0, /*is_causal=*/true,
      /*scale=*/{}, /*enable_gqa=*/true);
  return output_(mixed.transpose(1, 2).flatten(2));
}

torch::Tensor Layer::forward(const torch::Tensor& x, const torch::Tensor& rotation) {
  const torch::Tensor attended = x + attend(before_attention_->forward(x), rotation);
  const torch::Tensor normal = before_mlp_->forward(attended);
  return attended + down_(torch::silu(gate_(normal)) * up_(normal));
}

Llama::Llama(const Config& config, bool recompute, std::int64_t lora)
    : recompute_(recompute), frequencies_(rotary_frequencies(config)) {
  const auto body = add_group(*this, "model");
  embedding_ = body->register_module(
      "embed_tokens",
      nn::Embedding(
          nn::EmbeddingOptions(config.vocabulary, config.width).padding_idx(config.padding_token)));
  const auto layers = add_group(*body, "layers");
  for (std::int64_t i = 0; i < config.layers; ++i) {
    layers_.push_back(
        layers->register_module(std::to_string(i), std::make_shared<Layer>(config, lora)));
  }
  norm_ = body->register_module("norm", std::make_shared<RmsNorm>(config));
  head_ =
      add_group(*this, "lm_head")
          ->register_parameter("weight", config.tied_head ? embedding_->weight
                                                          : torch::empty_like(embedding_->weight));

  const torch::NoGradGuard no_grad;
  for (const auto& parameter : named_parameters()) {
    parameter->requires_grad_(lora == 0 || is_adapter(parameter.key()));
    if (parameter.key().ends_with("bias") || parameter.key().ends_with("lora_B.weight")) {
      parameter->zero_();
    } else if (parameter->dim() == 2) {
      parameter->normal_(0, config.init_deviation);
    }
  }
}

torch::Tensor Llama::forward(const torch::Tensor& tokens) {
  frequencies_ = frequencies_.to(tokens.device());
  const torch::Tensor angles =
      torch::outer(torch::arange(tokens.size(1), frequencies_.options()), frequencies_)
          .repeat({1, 2});
  const torch::Tensor rotation = torch::stack({angles.cos(), angles.sin()});
  torch::Tensor x = embedding_(tokens);
  for (const auto& layer : layers_) {
    x = recompute_ ? fsdp::activation_checkpoint(layer, x, rotation)
                   : fsdp::call(layer, x, rotation);
  }
  return torch::linear(norm_->forward(x), head_).to(torch::kFloat);
}

}  // namespace llama

#pragma once

// The names that the manual's C++ fragments use without declaring them. The fragments are compiled
// but never linked, so nothing here needs a definition. A fragment may declare any name anew.

#include <fsdp/fsdp.h>
#include <torch/torch.h>

#include <iostream>
#include <mutex>
#include <shared_mutex>

// A fragment often ends before it uses its results.
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"
#pragma GCC diagnostic ignored "-Wunused-variable"

namespace docs {

struct Config {};

struct Block : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x);
};

struct GptImpl : torch::nn::Module {
  explicit GptImpl(const Config& config);
  torch::Tensor forward(const torch::Tensor& x);

  torch::nn::Embedding tokens;
  std::vector<std::shared_ptr<Block>> blocks;
  torch::nn::LayerNorm norm;
  torch::nn::Linear head;
};
TORCH_MODULE(Gpt);

extern Config config;
extern Gpt model, average, copy, critic, generator, target;
extern std::shared_ptr<Block> block;
extern torch::optim::AdamW optimizer, critic_adam, generator_adam;
extern torch::optim::StepLR scheduler;
extern torch::Tensor batch, labels, loss, new_rows, tokens, w1, w2, x;
extern std::vector<torch::Tensor>* loader;
extern at::Generator noise;
extern fsdp::World world;
extern fsdp::Sampler sampler;
extern std::filesystem::path folder;
extern std::shared_mutex copy_mutex;
extern c10::intrusive_ptr<c10d::Backend> gloo, nccl;
extern std::int64_t classes, episodes, games, own_episodes, step, steps, width;
extern double best;

torch::Tensor loss_of(const torch::Tensor& output);
void train_one_step();

// The Q-learning loop in failures.md.

struct Batch {
  [[nodiscard]] std::int64_t size() const;
};

struct ReplayBuffer {
  Batch sample();
};

extern ReplayBuffer buffer;

int play_one_step(Gpt& model, ReplayBuffer& buffer);
torch::Tensor squared_errors(Gpt& model, Gpt& target, const Batch& batch);

// The custom optimizer in checkpoints.md.

struct Lion : torch::optim::Optimizer {};

struct LionOptions : torch::optim::OptimizerOptions {
  using Betas = std::tuple<double, double>;
  TORCH_ARG(double, lr);
  TORCH_ARG(Betas, betas);
};

struct LionState : torch::optim::OptimizerParamState {
  TORCH_ARG(torch::Tensor, exp_avg);
};

}  // namespace docs

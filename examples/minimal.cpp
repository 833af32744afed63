// Fits a small network to y = sin(x1 + ... + x8).   Run it with: fsdp-run -n 2 minimal

#include <fsdp/fsdp.h>
#include <torch/torch.h>

#include <iostream>

int main() try {
  const fsdp::World world = fsdp::init();

  torch::nn::Sequential model(torch::nn::Linear(8, 64), torch::nn::Tanh(),
                              torch::nn::Linear(64, 1));
  for (const auto& layer : model->children()) {
    fsdp::fully_shard(layer);  // Each call makes a unit, which is gathered only while it is in use.
  }
  fsdp::fully_shard(model);

  torch::optim::AdamW optimizer(model->parameters(), 1e-2);  // It sees this rank's shards.
  torch::manual_seed(world.rank());                          // Each rank draws its own batches.

  for (int step = 1; step <= 300; ++step) {
    const torch::Tensor x = torch::rand({64, 8}, world.device());
    const torch::Tensor loss = torch::mse_loss(model->forward(x), x.sum(1, true).sin());
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    if (step % 100 == 0 && world.rank() == 0) {
      std::cout << "step " << step << ", loss " << loss.item<float>() << '\n';
    }
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

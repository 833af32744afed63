// Moves a small model and its optimizer between files, for the tests that involve PyTorch.
//
//   saver [step | load|pretrained|save|export|save-and-exit PATH]...

#include <fsdp/fsdp.h>
#include <torch/torch.h>

#include <iostream>

namespace {

// twin.py has the same.
struct Twin : torch::nn::Module {
  Twin() {
    register_module("tied", std::make_shared<torch::nn::Module>())
        ->register_parameter("weight", tokens->weight);
    register_buffer("count", torch::tensor(3.0));
  }

  torch::Tensor loss() { return mix(tokens->weight).square().mean() * one_row.sum(); }

  torch::nn::Embedding tokens = register_module("tokens", torch::nn::Embedding(11, 8));
  torch::nn::Linear mix = register_module("mix", torch::nn::Linear(8, 5));
  torch::Tensor one_row = register_parameter("one_row", torch::randn({1, 4}));
};

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  Twin model;
  fsdp::fully_shard(model.mix);
  fsdp::fully_shard(model);
  std::vector<torch::Tensor> parameters = model.parameters();
  parameters.pop_back();  // The tied one.
  torch::optim::AdamW optimizer(parameters, 0.01);
  for (auto word = arguments.begin(); word != arguments.end(); ++word) {
    const std::string& command = *word;
    if (command == "step") {
      optimizer.zero_grad();
      model.loss().backward();
      optimizer.step();
    } else if (command == "load") {
      fsdp::load_checkpoint(*++word, model, optimizer);
    } else if (command == "pretrained") {
      fsdp::load_pretrained(*++word, model);
    } else if (command == "save") {
      fsdp::save_checkpoint(*++word, model, optimizer, {.step = 5, .values = {{"epoch", 2}}});
    } else if (command == "export") {
      fsdp::save_pretrained(*++word, model, {.max_file_bytes = 400});
    } else {
      const fsdp::PendingSave pending = fsdp::save_checkpoint_async(*++word, model);
      std::exit(0);  // NOLINT(concurrency-mt-unsafe): that is the test.
    }
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + "\n";
  return 1;
}

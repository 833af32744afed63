// A small training program for the tests of whole jobs.   probe [FAULT]
//
// The last rank commits the fault in its third step: kill, throw, freeze, leave or drop. With
// "short", it cuts a last evaluation short.

#include <fsdp/fsdp.h>
#include <torch/torch.h>

#include <csignal>
#include <iostream>

namespace {

// Returns false if the rank should leave the loop.
bool commit(const std::string& fault, torch::nn::Sequential& model, const fsdp::World& world) {
  if (fault == "throw") {
    throw std::runtime_error("on purpose");
  }
  if (fault == "kill" || fault == "freeze") {
    return std::raise(fault == "kill" ? SIGKILL : SIGSTOP) == 0;
  }
  if (fault == "drop") {  // In the middle of the route, whose gathers it then has to play.
    model[0]->as<torch::nn::Linear>()->forward(torch::ones({4}, world.device()));
  }
  return fault.empty() || fault == "short";
}

// The second pass follows a learned route, so no vote tells the others that a rank has gone.
void evaluate(torch::nn::Sequential& model, const fsdp::World& world) {
  const torch::NoGradGuard no_grad;
  model->forward(torch::ones({4}, world.device()));
  if (world.rank() == world.size() - 1) {
    commit("drop", model, world);
  } else {
    model->forward(torch::ones({4}, world.device()));
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string fault = argc > 1 ? argv[1] : "";
  const fsdp::World world =
      fsdp::init({.timeout = std::chrono::seconds(fault == "freeze" ? 4 : 60)});
  torch::manual_seed(0);
  torch::nn::Sequential model;
  for (int i = 0; i < 4; ++i) {
    model->push_back(torch::nn::Linear(4, 4));
    fsdp::fully_shard(model[i]);
  }
  fsdp::fully_shard(model);
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  for (int step = 0; step < 4; ++step) {
    if (step == 2 && world.rank() == world.size() - 1 && !commit(fault, model, world)) {
      return 0;
    }
    optimizer.zero_grad();
    model->forward(torch::ones({4}, world.device())).square().sum().backward();
    optimizer.step();
  }
  if (fault == "short") {
    evaluate(model, world);
    return 0;
  }
  const auto sum = fsdp::full_state_dict(model)["0.weight"].sum().item<double>();
  fsdp::collectives::all_gather(torch::ones({1 << 20}));  // Dropped, and still under way at exit.
  std::cout << c10::str("rank ", world.rank(), " of ", world.size(), ": ", std::lround(sum * 1e4),
                        "\n");
  return 0;
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + "\n";
  return 1;
}

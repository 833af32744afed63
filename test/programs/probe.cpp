// A small training program for the tests of whole jobs.   probe [FAULT RANK]
//
// That rank commits the fault in the middle of its third forward. "absent" never joins the job,
// "generate" goes on using the model when the others have left, and "linger" sleeps at the end.
// "long" is no fault: it trains on random paths for 10,000 steps, and prints what the process
// holds. Nor is "backend", which prints that, or "child", which has a forked child try to read the
// model. "stray" leaves a fixed route, and "wide" trains a model of 4 MB.

#include <c10/util/env.h>
#include <fsdp/fsdp.h>
#include <malloc.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <torch/torch.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <iostream>
#include <random>
#include <thread>

namespace {

using Layers = std::vector<torch::nn::Linear>;

void write_to_a_broken_socket() {
  std::array<int, 2> ends{};
  ::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data());
  ::close(ends[1]);
  TORCH_CHECK(::write(ends[0], "x", 1) < 0 && errno == EPIPE);
}

// Returns false if the rank should leave.
bool commit(const std::string& fault) {
  if (fault == "throw") {
    throw std::runtime_error("on purpose");
  }
  if (fault == "orphan" && ::fork() == 0) {  // Like a data loader's worker, it has the sockets too.
    ::close(STDOUT_FILENO);
    ::close(STDERR_FILENO);
    std::cin.get();
    std::_Exit(0);
  }
  if (fault == "kill" || fault == "orphan" || fault == "freeze") {
    static_cast<void>(std::raise(fault == "freeze" ? SIGSTOP : SIGKILL));
  } else if (fault == "busy") {
    std::cout << "busy\n" << std::flush;
    ::pause();
  } else if (fault == "pipe") {
    write_to_a_broken_socket();
  }
  return fault != "drop";
}

torch::Tensor forward(Layers& layers, const std::vector<int>& path, torch::Tensor x) {
  for (const int layer : path) {
    x = layers[layer](x);
  }
  return x;
}

void print_holdings() {
  std::int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  const std::filesystem::directory_iterator descriptors("/proc/self/fd");
  std::cout << c10::str("holds ", ::mallinfo2().uordblks, " ", pages * ::getpagesize(), " ",
                        std::distance(descriptors, {}), "\n")
            << std::flush;
}

void train_long(Layers& layers, torch::optim::SGD& optimizer, const fsdp::World& world) {
  std::mt19937 random(world.rank());
  for (int step = 1; step <= 10'000; ++step) {
    const std::vector path{static_cast<int>(random() % 4), static_cast<int>(random() % 4)};
    optimizer.zero_grad();
    forward(layers, path, torch::ones({4}, world.device())).tanh().sum().backward();
    optimizer.step();
    if (step % 100 == 0 && world.rank() == 0) {
      print_holdings();
    }
  }
}

void train_on_a_fixed_route(Layers& layers, torch::optim::SGD& optimizer, bool strays) {
  fsdp::FixedRoute route;
  for (int step = 1; step <= 10; ++step) {
    optimizer.zero_grad();
    const std::vector path{0, strays && step == 6 ? 2 : 1};
    forward(layers, path, torch::ones({4}, fsdp::init().device())).tanh().sum().backward();
    optimizer.step();
    route.end_step();
  }
}

void read_in_a_child(const torch::Tensor& shard) {
  const pid_t child = ::fork();
  if (child == 0) {
    try {
      const fsdp::LocalScope rows;
      std::cout << shard.sum() << std::flush;
    } catch (const fsdp::UsageError& error) {
      std::cout << error.what() << '\n' << std::flush;
    }
    std::_Exit(0);
  }
  int status = 0;
  TORCH_CHECK(::waitpid(child, &status, 0) == child && status == 0, "the child crashed");
}

void run(const std::string& fault, bool at_fault) {
  const fsdp::World world = fsdp::init();
  world.set_resident_budget(0);
  if (fault == "backend") {
    std::cout << world.backend() + "\n";
  }
  torch::manual_seed(0);
  const std::int64_t width = fault == "wide" ? 512 : 4;
  Layers layers;
  torch::nn::Sequential model;
  for (int i = 0; i < 4; ++i) {
    model->push_back(layers.emplace_back(width, width));
  }
  fsdp::fully_shard(model, {.auto_wrap = fsdp::wrap::by_type<torch::nn::Linear>()});
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  const torch::Tensor input = torch::ones({width}, world.device());
  if (fault == "long") {
    train_long(layers, optimizer, world);
    return;
  }
  if (fault == "stray") {
    train_on_a_fixed_route(layers, optimizer, at_fault);
  }
  for (int step = 1; step <= 4; ++step) {
    const bool now = step == 3 && at_fault;
    if (now && fault == "leave") {
      return;
    }
    if (now && fault == "child") {
      read_in_a_child(layers[0]->weight);
    }
    optimizer.zero_grad();
    const torch::Tensor hidden = forward(layers, {0, 1}, input);
    if (now && !commit(fault)) {
      return;
    }
    forward(layers, {2, 3}, hidden).square().sum().backward();
    optimizer.step();
  }
  if (fault == "generate") {
    const torch::NoGradGuard no_grad;
    torch::Tensor x = input;
    for (int token = 0; token < (at_fault ? 5 : 1); ++token) {
      x = model->forward(x).tanh();
    }
    std::cout << (at_fault ? c10::str("generated ", std::lround(x.sum().item<double>() * 1e3))
                           : "");
    return;
  }
  const auto sum = fsdp::full_state_dict(model)["0.weight"].sum().item<double>();
  fsdp::collectives::all_gather(torch::ones({1 << 20}));  // Dropped, and still under way at exit.
  std::cout << c10::str("rank ", world.rank(), " of ", world.size(), ": ", std::lround(sum * 1e4),
                        "\n");
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string fault = argc > 1 ? argv[1] : "";
  const bool at_fault = argc > 2 && c10::utils::get_env("RANK") == argv[2];
  if (fault == "absent" && at_fault) {
    ::pause();
  }
  run(fault, at_fault);
  std::this_thread::sleep_for(std::chrono::seconds(fault == "linger" && at_fault ? 10 : 0));
  return 0;
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + "\n";
  return 1;
}

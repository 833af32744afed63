// One rank of the benchmark, in C++. compare.py describes the protocol, and worker.py is its twin.
//
//   bench-worker libfsdp|plain cpu|cuda WIDTH BLOCKS TOKENS BATCH

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/DeviceAccelerator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <fmt/format.h>
#include <fsdp/fsdp.h>
#include <sys/resource.h>
#include <torch/optim/adamw.h>
#include <torch/utils.h>

#include <chrono>
#include <iostream>
#include <string>
#include <vector>

#include "gpt/model.h"

namespace {

std::int64_t peak_bytes(c10::Device device) {
  if (device.is_cuda()) {
    return at::accelerator::getDeviceStats(device.index()).allocated_bytes[0].peak;
  }
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * 1024;  // NOLINT(*-union-access)
}

void run(const std::vector<std::string>& arguments) {
  const fsdp::World world = fsdp::init({.device = c10::Device(arguments.at(1))});
  const c10::Device device = world.device();
  const gpt::Config config{.width = std::stoll(arguments.at(2)),
                           .blocks = std::stoll(arguments.at(3)),
                           .context = std::stoll(arguments.at(4))};
  const std::int64_t batch = std::stoll(arguments.at(5));
  std::cout << peak_bytes(device) << '\n' << std::flush;

  gpt::Gpt model(config);
  torch::manual_seed(0);
  model.initialize();
  if (arguments.at(0) == "plain") {
    model.to(device);
  } else {
    for (const auto& block : model.blocks) {
      fsdp::fully_shard(block);
    }
    fsdp::fully_shard(model);
  }
  torch::optim::AdamW optimizer(model.parameters(), 1e-4);
  const auto draws = at::detail::createCPUGenerator(world.rank());

  for (std::string line; std::getline(std::cin, line);) {
    const torch::Tensor windows =
        torch::randint(gpt::kVocabulary, {batch, config.context + 1}, draws, torch::kLong)
            .to(device);
    const auto start = std::chrono::steady_clock::now();
    optimizer.zero_grad();
    const torch::Tensor loss = model.loss(windows);
    loss.backward();
    optimizer.step();
    const auto value = loss.item<double>();  // On a GPU this waits for the step to end.
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    std::cout << fmt::format("{} {} {}\n", elapsed.count(), value, peak_bytes(device))
              << std::flush;
  }
}

}  // namespace

int main(int argc, char** argv) try {
  run({argv + 1, argv + argc});
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

// One rank of the benchmark, in C++. contender.py describes the protocol, and worker.py is its
// twin.
//
//   bench-worker libfsdp|floor fused|stock|none real|fake|slow DEVICE WIDTH BLOCKS TOKENS BATCH

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <c10/util/env.h>
#include <fmt/format.h>
#include <fsdp/fsdp.h>
#include <malloc.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>
#include <torch/utils.h>

#include <fstream>
#include <iostream>
#include <string>
#include <vector>

#include "gpt/model.h"
#include "link.h"
#include "measure.h"

namespace {

using bench::peak_bytes;
using bench::timed;

struct Outcome {
  double seconds = 0;
  double figure = 0;
};

Outcome transfer(const std::string& verb, const std::string& folder, gpt::Gpt& model,
                 torch::optim::Optimizer& optimizer) {
  Outcome outcome{.seconds = timed([&] {
                    verb == "save"
                        ? fsdp::save_checkpoint(folder, model, optimizer)
                        : static_cast<void>(fsdp::load_checkpoint(folder, model, optimizer));
                  })};
  const fsdp::LocalScope rows;
  for (const torch::Tensor& shard : model.parameters()) {
    outcome.figure += shard.detach().to(torch::kDouble).square().sum().item<double>();
  }
  return outcome;
}

// On the CPU it is the kernel's count, once the heap has given back what training left in it.
Outcome export_model(const std::string& folder, gpt::Gpt& model, c10::Device device) {
  const auto high_water = [&] {
    std::ifstream status("/proc/self/status");
    for (std::string word; status >> word && word != "VmHWM:";) {
    }
    std::int64_t kibibytes = 0;
    status >> kibibytes;
    return device.is_cpu() ? kibibytes * 1024 : peak_bytes(device);
  };
  if (!device.is_cpu()) {
    at::accelerator::resetPeakStats(device.index());
  }
  ::malloc_trim(0);
  std::ofstream("/proc/self/clear_refs") << "5";  // Resets the peak.
  const std::int64_t before = high_water();
  const double seconds = timed([&] { fsdp::save_pretrained(folder, model); });
  return {.seconds = seconds, .figure = static_cast<double>(high_water() - before)};
}

Outcome keep_in_memory(const std::string& folder, gpt::Gpt& model,
                       torch::optim::Optimizer& optimizer) {
  fsdp::PendingSave save;
  const double call =
      timed([&] { save = fsdp::save_checkpoint_in_memory(folder, model, optimizer); });
  return {.seconds = call + timed([&] { save.wait(); }), .figure = call};
}

Outcome clip(gpt::Gpt& model, bool by_stock) {
  constexpr double kBelowAnyNorm = 1e-3;
  Outcome outcome;
  outcome.seconds = timed([&] {
    outcome.figure = by_stock ? torch::nn::utils::clip_grad_norm_(model.parameters(), kBelowAnyNorm)
                              : fsdp::clip_grad_norm(model, kBelowAnyNorm).item<double>();
  });
  return outcome;
}

double seconds_a_vote() {
  constexpr int kVotes = 200;
  const fsdp::StopSignal signal(std::vector<int>{});  // Asking it is one vote and nothing else.
  static_cast<void>(signal.requested());
  return timed([&] {
           for (int i = 0; i < kVotes; ++i) {
             static_cast<void>(signal.requested());
           }
         }) /
         kVotes;
}

fsdp::World join_world(const std::string& group, c10::Device device) {
  if (group == "real") {
    return fsdp::init({.device = device});
  }
  at::Context::setFlushDenormal(true);  // What it computes with is whatever the buffers hold.
  const int size = std::stoi(c10::utils::get_env("WORLD_SIZE").value_or(""));
  return fsdp::init({.device = device,
                     .group = group == "fake" ? bench::fake_group(size) : bench::slow_group(size)});
}

// The floor's share of the optimizer's work: every Nth block, and on rank 0 the rest.
std::vector<torch::Tensor> share_of(const gpt::Gpt& model, const fsdp::World& world) {
  std::vector<torch::Tensor> share;
  for (const auto& parameter : model.named_parameters()) {
    const std::string& name = parameter.key();
    if ((name.starts_with("blocks.") ? std::stoi(name.substr(7)) : 0) % world.size() ==
        world.rank()) {
      share.push_back(parameter.value());
    }
  }
  return share;
}

std::unique_ptr<torch::optim::AdamW> make_optimizer(const std::string& kind,
                                                    const std::vector<torch::Tensor>& parameters) {
  if (kind == "stock") {
    return std::make_unique<torch::optim::AdamW>(parameters, 1e-4);
  }
  return std::make_unique<fsdp::optim::AdamW>(
      kind == "fused" ? parameters : std::vector<torch::Tensor>(), 1e-4);
}

void run(const std::vector<std::string>& arguments) {
  const fsdp::World world = join_world(arguments.at(2), c10::Device(arguments.at(3)));
  const c10::Device device = world.device();
  const gpt::Config config{.width = std::stoll(arguments.at(4)),
                           .blocks = std::stoll(arguments.at(5)),
                           .context = std::stoll(arguments.at(6))};
  const std::int64_t batch = std::stoll(arguments.at(7));
  std::cout << peak_bytes(device) << '\n' << std::flush;

  gpt::Gpt model(config);
  torch::manual_seed(0);
  model.initialize();
  const bool is_floor = arguments.at(0) == "floor";
  if (is_floor) {
    model.to(device);
  } else {
    for (const auto& block : model.blocks) {
      fsdp::fully_shard(block);
    }
    fsdp::fully_shard(model);
  }
  const std::vector<torch::Tensor> parameters = model.parameters();
  const auto optimizer =
      make_optimizer(arguments.at(1), is_floor ? share_of(model, world) : parameters);
  torch::optim::SGD all(parameters, 0);  // For its `zero_grad`.
  const auto draws = at::detail::createCPUGenerator(world.rank());

  std::int64_t votes_in_step = 0;
  for (std::string line; std::getline(std::cin, line);) {
    const std::string verb = line.substr(0, line.find(' '));
    const std::string folder = line.substr(line.find(' ') + 1);
    Outcome outcome;
    if (verb == "step") {
      const torch::Tensor windows =
          torch::randint(gpt::kVocabulary, {batch, config.context + 1}, draws, torch::kLong)
              .to(device);
      const std::int64_t votes_before = world.stats().votes;
      outcome.seconds = timed([&] {
        all.zero_grad();
        const torch::Tensor loss = model.loss(windows);
        loss.backward();
        optimizer->step();
        outcome.figure = loss.item<double>();  // On a GPU this waits for the step to end.
      });
      votes_in_step = world.stats().votes - votes_before;
    } else if (verb == "vote") {
      outcome = {.seconds = seconds_a_vote(), .figure = static_cast<double>(votes_in_step)};
    } else if (verb == "clip") {
      outcome = clip(model, /*by_stock=*/folder == "stock");
    } else if (verb == "keep") {
      outcome = keep_in_memory(folder, model, *optimizer);
    } else if (verb == "link") {
      set_link_bandwidth(std::stod(folder));
      outcome.seconds = take_link_seconds();
    } else {
      outcome = verb == "export" ? export_model(folder, model, device)
                                 : transfer(verb, folder, model, *optimizer);
    }
    std::cout << fmt::format("{} {} {}\n", outcome.seconds, outcome.figure, peak_bytes(device))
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

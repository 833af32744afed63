// One rank of a job that scale.py measures. Rank 0 prints the largest figure of any rank.
//
//   bench-scale ranks FOLDER   what a rank's start, votes, initialization and load cost. Then one
//                              rank dies, and the others print the seconds until they knew which.
//   bench-scale units COUNT    the seconds of fully_shard, of the first step and of a steady one

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fsdp/fsdp.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include <csignal>
#include <ctime>
#include <fstream>
#include <iostream>
#include <thread>

#include "measure.h"

namespace {

void print_largest(const std::vector<double>& figures) {
  const torch::Tensor largest =
      fsdp::collectives::all_reduce(torch::tensor(figures, torch::kDouble),
                                    fsdp::collectives::ReduceOp::Max)
          .clone();
  if (fsdp::init().rank() == 0) {
    const auto* const first = largest.const_data_ptr<double>();
    std::cout << fmt::format("{}\n", fmt::join(first, first + largest.numel(), " ")) << std::flush;
  }
}

// The ranks share a few cores, so a clock would mostly time the others.
double processor_seconds(const std::function<void()>& work) {
  const std::clock_t start = std::clock();
  work();
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

// It counts what Gloo sends, with its headers, and not the watch's reports.
double bytes_written() {
  std::ifstream counts("/proc/self/io");
  std::string word;
  double bytes = 0;
  counts >> word >> bytes >> word >> bytes;
  return bytes;
}

double bytes_a_vote() {
  constexpr int kVotes = 20;
  const fsdp::StopSignal signal(std::vector<int>{});
  const double before = bytes_written();
  for (int i = 0; i < kVotes; ++i) {
    static_cast<void>(signal.requested());
  }
  return (bytes_written() - before) / kVotes;
}

torch::nn::Sequential layers(std::int64_t count, std::int64_t width) {
  torch::nn::Sequential model;
  for (std::int64_t i = 0; i < count; ++i) {
    model->push_back(torch::nn::Linear(torch::nn::LinearOptions(width, width).bias(false)));
  }
  return model;
}

void outlive_a_rank(const fsdp::World& world) {
  const int victim = world.size() / 2;
  fsdp::collectives::barrier();
  std::string message;
  const double seconds = bench::timed([&] {
    try {
      if (world.rank() == victim) {
        static_cast<void>(std::raise(SIGKILL));
      }
      fsdp::collectives::barrier();
    } catch (const fsdp::CommError& error) {
      message = error.what();
    }
  });
  const bool is_named = message.find(fmt::format("rank {} has died", victim)) != std::string::npos;
  std::cout << (is_named ? seconds : NAN) << '\n' << std::flush;
  std::this_thread::sleep_for(std::chrono::hours(1));
}

void measure_ranks(const std::string& folder) {
  const fsdp::World world = fsdp::init();
  const double vote = bytes_a_vote();
  const auto descriptors = std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  // Rank 0 also serves the store, with a socket for each rank.
  std::vector figures{world.rank() == 0 ? 0 : static_cast<double>(descriptors), vote};
  for (const bool independent : {false, true}) {
    torch::manual_seed(0);
    auto model =
        fsdp::deferred_init([] { return layers(64, 1024); }, {.independent_draws = independent});
    fsdp::fully_shard(model);
    figures.push_back(processor_seconds([&] { fsdp::materialize(model); }));
    if (independent) {
      fsdp::save_checkpoint(folder, model);
      figures.push_back(processor_seconds([&] { fsdp::load_checkpoint(folder, model); }));
    }
  }
  print_largest(figures);
  outlive_a_rank(world);
}

void measure_units(std::int64_t count) {
  fsdp::init();
  auto model = layers(count, 8);
  std::vector figures{bench::timed([&] {
    for (const auto& layer : model->children()) {
      fsdp::fully_shard(layer);
    }
    fsdp::fully_shard(model);
  })};
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  std::vector<double> steps(7);
  for (double& seconds : steps) {
    seconds = bench::timed([&] {
      optimizer.zero_grad();
      torch::Tensor sum = torch::zeros({8});
      for (const auto& layer : model->children()) {
        sum = sum + layer->as<torch::nn::Linear>()->forward(torch::ones({8}));
      }
      sum.sum().backward();
      optimizer.step();
    });
  }
  std::sort(steps.begin() + 2, steps.end());
  figures.insert(figures.end(), {steps[0], steps[4]});
  print_largest(figures);
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  std::cout << "0\n" << std::flush;  // See `launch` in contender.py.
  if (arguments.at(0) == "ranks") {
    measure_ranks(arguments.at(1));
  } else {
    measure_units(std::stoll(arguments.at(1)));
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

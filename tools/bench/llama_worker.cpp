// One rank that trains a Llama. It obeys only `step`, and llama_worker.py does the same in Python.
//
//   bench-llama written|exported DEVICE FOLDER TOKENS BATCH

#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>
#include <fsdp/fsdp.h>

#include <iostream>
#include <string>
#include <vector>

#include "llama/model.h"
#include "measure.h"

namespace {

void run(const std::vector<std::string>& arguments) {
  const fsdp::World world = fsdp::init({.device = c10::Device(arguments.at(1))});
  const std::filesystem::path folder = arguments.at(2);
  const std::vector<std::int64_t> shape{std::stoll(arguments.at(4)),
                                        std::stoll(arguments.at(3)) + 1};
  const llama::Config config = llama::read_config(folder);
  std::cout << bench::peak_bytes(world.device()) << '\n' << std::flush;

  std::shared_ptr<llama::Llama> written;
  std::shared_ptr<fsdp::ImportedModel> exported;
  const fsdp::ShardOptions options{.auto_wrap = fsdp::wrap::by_name("model.layers.*")};
  if (arguments.at(0) == "written") {
    written = fsdp::deferred_init([&] { return std::make_shared<llama::Llama>(config, false); });
    fsdp::fully_shard(written, options);
    fsdp::load_pretrained(folder, written);
  } else {
    exported = fsdp::load_model(folder / "model.pt2");
    fsdp::fully_shard(exported, options);
  }
  fsdp::optim::AdamW optimizer(written ? written->parameters() : exported->parameters(), 1e-4);
  const auto draws = at::detail::createCPUGenerator(world.rank());

  for (std::string line; std::getline(std::cin, line);) {
    const torch::Tensor windows =
        torch::randint(config.vocabulary, shape, draws, torch::kLong).to(world.device());
    double figure = 0;
    const double seconds = bench::timed([&] {
      optimizer.zero_grad();
      const torch::Tensor tokens = windows.slice(1, 0, -1);
      const torch::Tensor logits =
          written ? fsdp::call(written, tokens) : exported->forward({tokens})[0].toTensor();
      const torch::Tensor loss =
          torch::cross_entropy_loss(logits.flatten(0, 1), windows.slice(1, 1).flatten());
      loss.backward();
      optimizer.step();
      figure = loss.item<double>();
    });
    std::cout << fmt::format("{} {} {}\n", seconds, figure, bench::peak_bytes(world.device()))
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

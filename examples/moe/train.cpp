// Trains a mixture-of-experts GPT on a text file or folder.   Run it with: fsdp-run -n 2 train-moe

#include <ATen/CPUGeneratorImpl.h>
#include <fmt/ranges.h>
#include <fsdp/fsdp.h>
#include <torch/utils.h>

#include <iostream>
#include <numeric>

#include "gpt/text.h"
#include "moe/model.h"
#include "parse_arguments.h"

namespace {

struct Options {
  std::filesystem::path text = GPT_DEFAULT_TEXT;
  moe::Config model{{.width = 128, .blocks = 2, .context = 64}, 8, 2};
  int expert_ranks = 0;
  std::int64_t steps = 300;
  std::int64_t batch = 16;
  double learning_rate = 3e-3;
  double balance = 0.01;
};

std::optional<int> parse_options(int argc, char** argv, Options& options) {
  const CLI::Range positive(1, 1'000'000'000, "POSITIVE");
  CLI::App app("Trains a byte-level GPT whose experts are split along one axis of the ranks.",
               "train-moe");
  app.option_defaults()->always_capture_default();
  app.add_option("text", options.text, "A text file, or a folder of them")
      ->default_str("libfsdp's own source");
  app.add_option("--experts", options.model.experts, "Experts in each block")->check(positive);
  app.add_option("--top-k", options.model.top_k, "Experts for each token")->check(positive);
  app.add_option("--expert-ranks", options.expert_ranks, "Ranks that split the experts")
      ->default_str("as many as can")
      ->check(positive);
  app.add_option("--width", options.model.width, "The model's width, a multiple of 32")
      ->check(positive);
  app.add_option("--blocks", options.model.blocks, "Transformer blocks")->check(positive);
  app.add_option("--context", options.model.context, "Bytes in a window")->check(positive);
  app.add_option("--steps", options.steps, "Optimizer steps")->check(positive);
  app.add_option("--batch", options.batch, "Windows a step, over all ranks")->check(positive);
  app.add_option("--learning-rate", options.learning_rate, "AdamW's")->check(CLI::PositiveNumber);
  app.add_option("--balance", options.balance, "The weight of the loss that evens out the experts")
      ->check(CLI::NonNegativeNumber);
  return parse_arguments(app, argc, argv);
}

void check_options(const Options& options, const fsdp::World& world) {
  if (options.model.width % gpt::kHeadSize != 0 || options.model.top_k > options.model.experts ||
      options.batch < world.size()) {
    throw std::runtime_error(
        "expected a --width that is a multiple of 32, a --top-k of at most --experts, and a "
        "--batch with a window for each rank");
  }
}

// Every rank must call it.
std::string describe_load(const moe::Gpt& model) {
  std::string text = "the share of the tokens that each expert got in the last step, in percent:";
  for (std::size_t i = 0; i < model.blocks.size(); ++i) {
    const torch::Tensor load = fsdp::mean_over_ranks(model.blocks[i]->experts->load).cpu() * 100;
    text += fmt::format("\nblock {}: {:5.1f}", i,
                        fmt::join(std::span(load.const_data_ptr<float>(), load.numel()), " "));
  }
  return text;
}

void train(const Options& options) {
  std::string text = gpt::read_text(options.text, options.model.context + 1).training;
  const torch::Tensor windows = torch::from_blob(text.data(), {std::ssize(text)}, torch::kByte)
                                    .unfold(0, options.model.context + 1, 1);
  const fsdp::World world = fsdp::init();
  check_options(options, world);
  std::ostream log(world.rank() == 0 ? std::cout.rdbuf() : nullptr);

  const int most = std::gcd(world.size(), static_cast<int>(options.model.experts));
  const fsdp::DeviceMesh mesh(
      {{"data"}, {"expert", options.expert_ranks > 0 ? options.expert_ranks : most}});
  torch::manual_seed(1);
  moe::Gpt model(options.model, mesh["expert"]);
  log << fsdp::fully_shard(model, {.auto_wrap = fsdp::wrap::by_type<moe::Block>()}) << '\n';

  fsdp::optim::AdamW optimizer(model.parameters(), options.learning_rate);
  const auto draws = at::detail::createCPUGenerator(1);
  for (std::int64_t step = 1; step <= options.steps; ++step) {
    const torch::Tensor picks =
        torch::randint(windows.size(0), {options.batch}, draws, torch::kLong)
            .tensor_split(world.size())[world.rank()];
    const double share = static_cast<double>(picks.size(0)) / static_cast<double>(options.batch);
    const torch::Tensor loss = model.loss(windows.index({picks}).to(world.device(), torch::kLong));
    torch::Tensor total = loss;
    for (const auto& block : model.blocks) {
      total = total + (block->experts->imbalance * options.balance);
    }
    optimizer.zero_grad();
    (total * share * world.size()).backward();
    fsdp::clip_grad_norm(model, 1.0);
    optimizer.step();
    if (step % std::max<std::int64_t>(options.steps / 10, 1) == 0) {
      log << fmt::format("step {:>5}/{}  loss {:.4f}\n", step, options.steps,
                         fsdp::mean_over_ranks(loss.item<double>(), share))
          << std::flush;
    }
  }
  log << describe_load(model) << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  Options options;
  if (const auto status = parse_options(argc, argv, options)) {
    return *status;
  }
  train(options);
  return 0;
} catch (const std::exception& error) {
  std::cerr << std::string("train-moe: ") + error.what() + "\n";
  return 1;
}

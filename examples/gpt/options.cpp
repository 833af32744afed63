#include "gpt/options.h"

#include <CLI/CLI.hpp>

#include "parse_arguments.h"

namespace gpt {

std::optional<int> parse_options(int argc, char** argv, Options& options) {
  const CLI::Range positive(std::int64_t{1}, std::int64_t{1'000'000'000}, "POSITIVE");
  const CLI::Validator whole_heads(
      [](const std::string& width) {
        return std::stoll(width) % 32 == 0 ? "" : "not a multiple of 32";
      },
      "");
  options.text = GPT_DEFAULT_TEXT;

  CLI::App app(
      "Trains a byte-level GPT, sharded over the ranks that fsdp-run or another launcher started.",
      "train-gpt");
  app.option_defaults()->always_capture_default();
  app.add_option("text,--text", options.text, "A text file, or a folder of them")
      ->default_str("libfsdp's own source");
  app.add_option("--steps", options.steps, "Optimizer steps")->check(positive);
  app.add_option("--batch", options.batch, "Windows of text a step, over all ranks")
      ->check(positive);
  app.add_option("--context", options.context, "Bytes in a window")->check(positive);
  app.add_option("--width", options.width, "The model's width, a multiple of 32")
      ->check(positive)
      ->check(whole_heads);
  app.add_option("--blocks", options.blocks, "Transformer blocks")->check(positive);
  app.add_option("--learning-rate", options.learning_rate, "Its peak, after the warm-up")
      ->check(CLI::Range(1e-12, 10.0, "POSITIVE"));
  app.add_option("--seed", options.seed, "For the weights, the batches and the sample");
  app.add_option("--prompt", options.prompt, "What the sample continues");
  app.add_option("--sample-bytes", options.sample_bytes, "The sample's length")->check(positive);
  CLI::Option* const checkpoints =
      app.add_option("--checkpoint-dir", options.checkpoint_dir,
                     "Keep the last three checkpoints here, and resume from the latest");
  app.add_option("--checkpoint-every", options.checkpoint_every, "Steps between checkpoints")
      ->check(positive)
      ->needs(checkpoints);
  app.add_option("--memory-every", options.memory_every,
                 "Steps between further checkpoints, in the hosts' memory")
      ->check(positive)
      ->needs(checkpoints);
  if (const auto status = parse_arguments(app, argc, argv)) {
    return status;
  }
  if (options.prompt.empty()) {
    options.prompt = "\n";
  }
  return std::nullopt;
}

}  // namespace gpt

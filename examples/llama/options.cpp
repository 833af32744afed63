#include "llama/options.h"

#include <CLI/CLI.hpp>

#include "parse_arguments.h"

namespace llama {

std::optional<int> parse_options(const Program& program, int argc, char** argv, Options& options) {
  const CLI::Range positive(std::int64_t{1}, std::int64_t{1'000'000'000}, "POSITIVE");
  const CLI::Range count(std::int64_t{0}, std::int64_t{1'000'000'000}, "COUNT");
  const CLI::Validator finite(
      [](const std::string& text) {
        return text.find_first_of("nN") == std::string::npos ? "" : "not a finite number";
      },
      "");

  CLI::App app(program.purpose + " No rank ever holds the whole model.", program.name);
  app.option_defaults()->always_capture_default();
  app.add_option("model", options.model, program.model)->required();
  CLI::Option* const tokens =
      app.add_option("tokens", options.tokens, "A file from make_tokens.py");
  app.add_option("--export", options.export_dir,
                 "At the end, write a folder that transformers loads");
  app.add_option("--steps", options.steps, "Optimizer steps")->check(count);
  app.add_option("--batch", options.batch, "Windows a step, over all ranks")->check(positive);
  app.add_option("--micro-batch", options.micro_batch, "The most that a rank takes at once")
      ->check(positive);
  app.add_option("--context", options.context, "Tokens in a window")->check(positive);
  app.add_option("--learning-rate", options.learning_rate, "Its peak. A cosine takes it to a tenth")
      ->check(finite & CLI::PositiveNumber);
  app.add_option("--warmup", options.warmup, "Steps up to that peak")->check(count);
  app.add_option("--weight-decay", options.weight_decay, "For the matrices")
      ->check(finite & CLI::NonNegativeNumber);
  CLI::Option* const clipping =
      app.add_option("--max-grad-norm", options.max_grad_norm, "Clip to this")
          ->check(finite & CLI::PositiveNumber);
  app.add_option("--seed", options.seed, "For the windows' order, and any new weights");
  app.add_flag("--in-order", options.in_order, "Don't shuffle the windows");
  app.add_option("--optimizer", options.optimizer,
                 "Muon takes the layers' matrices, and AdamW the rest")
      ->check(CLI::IsMember({"adamw", "adamw8bit", "adafactor", "muon"}));
  app.add_flag("--step-in-backward", options.step_in_backward,
               "Free each layer's gradients at once. There is no clipping then")
      ->excludes(clipping);
  app.add_flag("--quantize-communication", options.quantize_communication,
               "Send weights and gradients as int8");
  if (program.builds_model) {
    CLI::Option* const scratch =
        app.add_flag("--from-scratch", options.from_scratch, "Start from random weights");
    CLI::Option* const lora =
        app.add_option("--lora", options.lora, "Train only adapters of this rank, and export those")
            ->check(positive)
            ->excludes(scratch);
    app.add_flag("--quantize-base", options.quantize_base, "Keep the frozen layers in 4 bits")
        ->needs(lora);
  }
  app.add_option("--dtype", options.dtype, "To compute in. The weights stay fp32")
      ->check(CLI::IsMember({"fp32", "bf16", "fp16"}));
  app.add_flag("--recompute", options.recompute, "Keep no activations inside a layer");
  app.add_flag("--offload", options.offload, "Keep weights and optimizer in host memory");
  CLI::Option* const checkpoints =
      app.add_option("--checkpoint-dir", options.checkpoint_dir,
                     "Keep the last two checkpoints here, and resume from the latest");
  app.add_option("--checkpoint-every", options.checkpoint_every, "Steps between checkpoints")
      ->check(positive)
      ->needs(checkpoints);
  app.add_option("--estimate", options.estimate,
                 "Only print the memory that each of this many ranks needs")
      ->check(positive);
  app.callback([&] {
    if (options.estimate == 0 && tokens->empty()) {
      throw CLI::RequiredError("tokens");
    }
    if (options.step_in_backward &&
        (options.dtype == "fp16" || !options.optimizer.starts_with("adamw"))) {
      throw CLI::ValidationError(
          "--step-in-backward needs an AdamW, and a dtype with no loss scale");
    }
  });
  return parse_arguments(app, argc, argv);
}

}  // namespace llama

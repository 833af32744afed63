// Fine-tunes a Hugging Face Llama.   Run it with: fsdp-run -n 2 train-llama MODEL TOKENS

#include <fmt/format.h>
#include <fsdp/fsdp.h>
#include <torch/utils.h>

#include <iostream>

#include "llama/adapters.h"
#include "llama/model.h"
#include "llama/trainer.h"

namespace llama {
namespace {

int train(const Options& options) {
  const Config config = read_config(options.model);
  if (options.estimate == 0 && options.context > config.sliding_window.value_or(options.context)) {
    throw std::runtime_error(
        fmt::format("--context is {}; expected at most the model's sliding_window of {}",
                    options.context, config.sliding_window.value_or(0)));
  }
  torch::manual_seed(options.seed);
  Llama model = fsdp::deferred_init([&] { return Llama(config, options.recompute, options.lora); });
  const auto initialize = [&] {
    if (options.lora > 0) {
      fsdp::load_pretrained(options.model, model, {.rename = [](const std::string& name) {
                              return is_adapter(name) ? "" : name;
                            }});
    } else if (!options.from_scratch) {
      fsdp::load_pretrained(options.model, model);
    }
    fsdp::materialize(model);  // What has no values yet.
  };
  return fine_tune({.model = &model,
                    .vocabulary = config.vocabulary,
                    .layers = fsdp::wrap::by_type<Layer>(),
                    .through_call = true,
                    .exempt_inputs = {1},  // A layer's rotation.
                    .logits_of = [&](const auto& tokens) { return fsdp::call(model, tokens); },
                    .initialize = initialize},
                   options);
}

}  // namespace
}  // namespace llama

int main(int argc, char** argv) try {
  llama::Options options;
  const llama::Program program{
      .name = "train-llama",
      .purpose = "Fine-tunes a Llama, Mistral or Qwen2 from a Hugging Face folder.",
      .model = "A folder with config.json and safetensors weights",
      .builds_model = true};
  if (const auto status = llama::parse_options(program, argc, argv, options)) {
    return *status;
  }
  return llama::train(options);
} catch (const std::exception& error) {
  std::cerr << std::string("train-llama: ") + error.what() + "\n";
  return 1;
}

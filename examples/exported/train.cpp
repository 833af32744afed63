// Fine-tunes a causal language model that export.py has exported. This process has no Python.
//
// Run it with: fsdp-run -n 2 train-exported FOLDER FOLDER/tokens

#include <fsdp/fsdp.h>

#include <iostream>
#include <regex>

#include "llama/config.h"
#include "llama/trainer.h"

namespace {

// The entries of the outermost lists of modules, such as "model.layers.3" or "transformer.h.3".
fsdp::wrap::Policy layers() {
  return fsdp::wrap::custom(
      [pattern = std::regex(R"(([^.\d][^.]*\.)+\d+)")](const fsdp::wrap::Candidate& module) {
        return std::regex_match(module.path, pattern);
      });
}

int train(const llama::Options& options) {
  const std::int64_t vocabulary = llama::read_vocabulary(options.model);
  const auto model = fsdp::load_model(
      options.model / "model.pt2",
      {.activation_checkpoint = options.recompute ? layers() : fsdp::wrap::Policy()});
  const auto logits_of = [&](const torch::Tensor& tokens) {
    return model->forward({tokens}).at(0).toTensor().to(torch::kFloat);
  };
  return llama::fine_tune(
      {.model = model.get(), .vocabulary = vocabulary, .layers = layers(), .logits_of = logits_of},
      options);
}

}  // namespace

int main(int argc, char** argv) try {
  llama::Options options;
  options.export_dir = "train-exported-output";
  const llama::Program program{.name = "train-exported",
                               .purpose = "Fine-tunes a causal language model from torch.export.",
                               .model = "A folder from export.py"};
  if (const auto status = llama::parse_options(program, argc, argv, options)) {
    return *status;
  }
  return train(options);
} catch (const std::exception& error) {
  std::cerr << std::string("train-exported: ") + error.what() + "\n";
  return 1;
}

#include "llama/optimizers.h"

#include <fsdp/optim.h>

#include <unordered_set>

namespace llama {
namespace {

using Tensors = std::vector<torch::Tensor>;

template <typename Optimizer, typename GroupOptions>
std::unique_ptr<Optimizer> decaying(const Tensors& matrices, const Tensors& others, double decay) {
  const auto with = [](double rate) {
    return std::make_unique<GroupOptions>(GroupOptions().weight_decay(rate));
  };
  return std::make_unique<Optimizer>(
      std::vector<torch::optim::OptimizerParamGroup>{{matrices, with(decay)}, {others, with(0)}});
}

}  // namespace

// `parameters()` lists a tied head twice, and an optimizer would step it twice.
Optimizers make_optimizers(const torch::nn::Module& model, const Options& options) {
  namespace optim = fsdp::optim;
  Tensors orthogonal;
  Tensors matrices;
  Tensors others;
  std::unordered_set<const void*> seen;
  for (const auto& parameter : model.named_parameters()) {
    if (!parameter->requires_grad() || !seen.insert(parameter->unsafeGetTensorImpl()).second) {
      continue;
    }
    const bool is_in_a_layer = parameter.key().find_first_of("0123456789") != std::string::npos;
    Tensors& list_for_a_matrix =
        options.optimizer == "muon" && is_in_a_layer ? orthogonal : matrices;
    (parameter->dim() == 2 ? list_for_a_matrix : others).push_back(*parameter);
  }
  const double decay = options.weight_decay;
  Optimizers optimizers;
  if (options.optimizer == "adamw8bit") {
    optimizers[""] = decaying<optim::AdamW8bit, optim::AdamW8bitOptions>(matrices, others, decay);
  } else if (options.optimizer == "adafactor") {
    optimizers[""] = decaying<optim::Adafactor, optim::AdafactorOptions>(matrices, others, decay);
  } else {
    optimizers[""] = decaying<optim::AdamW, optim::AdamWOptions>(matrices, others, decay);
  }
  if (!orthogonal.empty()) {
    optimizers["muon"] = std::make_unique<fsdp::Muon>(
        orthogonal, fsdp::MuonOptions().weight_decay(decay).match_rms_adamw(true));
  }
  return optimizers;
}

}  // namespace llama

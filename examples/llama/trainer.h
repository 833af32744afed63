#pragma once

// The training loop, which works for any causal language model.

#include <fsdp/fsdp.h>

#include <functional>

#include "llama/options.h"

namespace llama {

/// A model that is not sharded yet, and what the loop must know of it.
struct Trainee {
  torch::nn::Module* model = nullptr;
  std::int64_t vocabulary = 0;

  fsdp::wrap::Policy layers;  ///< Picks the modules that become units.
  bool through_call = false;  ///< Whether the model runs them through `fsdp::call`.
  decltype(fsdp::MixedPrecisionPolicy::exempt_inputs) exempt_inputs{};

  /// From tokens to the logits of those that follow, in fp32.
  std::function<torch::Tensor(const torch::Tensor&)> logits_of;

  /// Gives the shards their first values, unless the run resumes from a checkpoint.
  std::function<void()> initialize = [] {};
};

/// Shards the model, trains it and exports it. Returns the status to exit with.
int fine_tune(const Trainee& trainee, const Options& options);

}  // namespace llama

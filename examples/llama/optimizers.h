#pragma once

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <map>
#include <memory>
#include <string>

#include "llama/options.h"

namespace llama {

/// By their names in a checkpoint. The one named "" is always there.
using Optimizers = std::map<std::string, std::unique_ptr<torch::optim::Optimizer>>;

Optimizers make_optimizers(const torch::nn::Module& model, const Options& options);

}  // namespace llama

#pragma once

#include <torch/nn/module.h>

#include <string>

namespace fsdp::compat {

/// The module's own table of parameters, which `parameters()` reads.
inline torch::OrderedDict<std::string, at::Tensor>& parameter_table(torch::nn::Module& module) {
  struct Access : torch::nn::Module {
    static auto table() { return &Access::parameters_; }
  };
  return module.*Access::table();
}

}  // namespace fsdp::compat

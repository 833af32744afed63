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

/// An RNN keeps a list of its weights, whose raw pointers `flatten_parameters` reads on CUDA. This
/// fills the list from the table, with shards, which always have memory. Others are left alone.
void reread_parameters(torch::nn::Module& module);

}  // namespace fsdp::compat

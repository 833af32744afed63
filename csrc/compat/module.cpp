#include "compat/module.h"

#include <torch/nn/modules/rnn.h>

namespace fsdp::compat {
namespace {

template <typename Rnn>
void reread_as(torch::nn::Module& module) {
  struct Access : Rnn {
    static auto reread() { return &Access::reset_flat_weights; }
  };
  if (auto* const rnn = dynamic_cast<Rnn*>(&module)) {
    (rnn->*Access::reread())();
  }
}

}  // namespace

void reread_parameters(torch::nn::Module& module) {
  reread_as<torch::nn::RNNImpl>(module);
  reread_as<torch::nn::LSTMImpl>(module);
  reread_as<torch::nn::GRUImpl>(module);
}

}  // namespace fsdp::compat

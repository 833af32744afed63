// A user's own extension, which shards a C++ module in the Python program's world.

#include <fsdp/fully_shard.h>
#include <fsdp/parameters.h>
#include <pybind11/pybind11.h>
#include <torch/nn/modules/linear.h>

namespace {

// Returns the rows of this rank's shard, and the sum of the whole gradient.
std::pair<std::int64_t, double> step() {
  torch::nn::Linear layer(torch::nn::LinearOptions(4, 8).bias(false));
  fsdp::fully_shard(layer);
  layer(torch::full({4}, fsdp::init().rank(), torch::kFloat)).sum().backward();
  const torch::Tensor shard = layer->parameters()[0];
  return {fsdp::local_tensor(shard).size(0), shard.grad().sum().item<double>()};
}

}  // namespace

// NOLINTNEXTLINE: the macro's own code.
PYBIND11_MODULE(own, module) {
  module.def("step", step, pybind11::call_guard<pybind11::gil_scoped_release>());
}

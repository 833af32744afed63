#include "gan/models.h"

#include <torch/nn/init.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>

namespace gan {
namespace {

namespace nn = torch::nn;

void initialize(nn::Module& module) {
  for (auto& parameter : module.named_parameters(/*recurse=*/false)) {
    if (parameter->dim() > 1) {
      nn::init::normal_(parameter.value(), 0, 0.02);
    }
  }
}

}  // namespace

nn::Sequential make_generator(std::int64_t width) {
  const auto doubling = [](std::int64_t in, std::int64_t out) {
    return nn::ConvTranspose2d(
        nn::ConvTranspose2dOptions(in, out, 4).stride(2).padding(1).bias(false));
  };
  nn::Sequential model(
      nn::ConvTranspose2d(nn::ConvTranspose2dOptions(kNoise, 4 * width, 4).bias(false)),
      nn::BatchNorm2d(4 * width), nn::ReLU(), doubling(4 * width, 2 * width),
      nn::BatchNorm2d(2 * width), nn::ReLU(), doubling(2 * width, width), nn::BatchNorm2d(width),
      nn::ReLU(), doubling(width, 3), nn::Tanh());
  model->apply(initialize);
  return model;
}

nn::Sequential make_discriminator(std::int64_t width) {
  const auto halving = [](std::int64_t in, std::int64_t out) {
    return nn::Conv2d(nn::Conv2dOptions(in, out, 4).stride(2).padding(1).bias(false));
  };
  const auto leaky = [] { return nn::LeakyReLU(nn::LeakyReLUOptions().negative_slope(0.2)); };
  nn::Sequential model(halving(3, width), leaky(), halving(width, 2 * width),
                       nn::BatchNorm2d(2 * width), leaky(), halving(2 * width, 4 * width),
                       nn::BatchNorm2d(4 * width), leaky(),
                       nn::Conv2d(nn::Conv2dOptions(4 * width, 1, 4)), nn::Flatten());
  model->apply(initialize);
  return model;
}

}  // namespace gan

#pragma once

// A DCGAN for colour images of 32 by 32 pixels. Plain LibTorch.

#include <torch/nn/modules/container/sequential.h>

#include <cstdint>

namespace gan {

inline constexpr std::int64_t kSide = 32;
inline constexpr std::int64_t kNoise = 32;

/// From `[batch, kNoise, 1, 1]` to images with values from -1 to 1.
torch::nn::Sequential make_generator(std::int64_t width);

/// From images to one logit each.
torch::nn::Sequential make_discriminator(std::int64_t width);

}  // namespace gan

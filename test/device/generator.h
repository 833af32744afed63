#pragma once

// The test device's random numbers. As on CUDA, a generator is a seed and an offset.

#include <ATen/core/Generator.h>

#include <functional>

namespace fsdp::sim {

const at::Generator& default_generator(c10::DeviceIndex index);
at::Generator new_generator(c10::DeviceIndex index);

/// Runs a CPU kernel that draws from the CPU's default generator, so that it draws from this one.
void draw_from(at::Generator generator, const std::function<void()>& kernel);

}  // namespace fsdp::sim

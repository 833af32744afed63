#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <cstdint>

namespace fsdp::compat {

// Both take the generator's lock, and ignore the caller's modes.
at::Tensor generator_state(const at::Generator& generator);
void set_generator_state(at::Generator generator, const at::Tensor& state);

/// Moves the generator to a place that the key decides, far from all that it would have drawn.
/// `current_seed` stays, since a program may derive other seeds from it.
void jump(at::Generator generator, std::uint64_t key);

}  // namespace fsdp::compat

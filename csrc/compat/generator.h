#pragma once

#include <ATen/core/Generator.h>

#include <cstdint>

namespace fsdp::compat {

/// Moves the generator to a place that the key decides, far from all that it would have drawn.
/// `current_seed` stays, since a program may derive other seeds from it.
void jump(at::Generator generator, std::uint64_t key);

}  // namespace fsdp::compat

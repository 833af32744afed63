#pragma once

// One step of one parameter group, for the optimizers of C++ and of Python alike.

#include <fsdp/optim.h>

#include <span>

namespace fsdp::detail {

/// A parameter that has a gradient. The step counts itself in the state, and may replace its
/// tensors.
struct StepEntry {
  at::Tensor parameter;
  OwnState* state = nullptr;
};

/// The state is the first and the second moment.
void take_step(std::span<const StepEntry> entries, optim::AdamW8bitOptions options);
/// The state is the momentum.
void take_step(std::span<const StepEntry> entries, optim::MuonOptions options);
/// The state is the row factor and the column factor, or for a vector the variance in third place.
void take_step(std::span<const StepEntry> entries, optim::AdafactorOptions options);

/// The bytes of `AdamW8bit`'s state for such a parameter.
std::int64_t eight_bit_state_bytes(at::IntArrayRef sizes, at::ScalarType dtype);

}  // namespace fsdp::detail

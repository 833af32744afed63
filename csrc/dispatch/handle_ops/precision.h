#pragma once

// Operators on the parameters of a unit that has a `param_dtype`.

#include <cstdint>

#include "dispatch/call/trapped_call.h"

namespace fsdp::detail {

/// Whether the model's activations have been cast at a boundary.
enum class Activations : std::uint8_t {
  Unknown,  ///< They haven't, unless this is a backward.
  AsBuilt,
  Cast,
};

/// Sets that for the calling thread, and for any backward that it starts.
class ActivationScope {
 public:
  explicit ActivationScope(Activations activations);
  ~ActivationScope();
  ActivationScope(const ActivationScope&) = delete;
  ActivationScope& operator=(const ActivationScope&) = delete;

  /// Never `Unknown`.
  static Activations current();

 private:
  Activations before_;
};

/// Whether a boundary has cast the activations of the code that is running.
bool is_inside_cast_call();

/// Throws for a write to a parameter whose source may have been computed from its rounded values.
void refuse_rounded_source(const TrappedCall& call);

/// For a handle or a view of one, the same in the unit's exact unit, if it has one.
at::Tensor exact_alias(const at::Tensor& tensor, const Managed& managed);

/// For an operator that makes a tensor like its operand. Outside a call, that has the model's
/// dtype.
void use_dtype_as_built(TrappedCall& call);

/// `run_paged`, with the casts that let operands of different dtypes meet. A product runs in the
/// `param_dtype`, and any other operator in the dtype of the activations. Either way the result has
/// the dtype of those, so the code around it sees no change. A write goes to the exact unit, and
/// so does arithmetic on weights that is no part of a forward.
void run_in_precision(TrappedCall& call);

}  // namespace fsdp::detail

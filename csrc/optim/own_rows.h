#pragma once

// Lets an optimizer work on plain tensors with this rank's rows, behind the trap's back. A plain
// parameter counts as having all of its rows here.

#include <c10/util/FunctionRef.h>

#include "engine/meeting.h"
#include "optim/steps.h"

namespace fsdp::detail {

struct OwnRows : StepEntry {
  const Managed* shard = nullptr;  ///< Null for a plain parameter.
  at::Tensor rows{};
  at::Tensor gradient{};
  Box box{};  ///< Where those lie in the whole.

  /// This rank's rows of a tensor of the state that is cut as the parameter is. It starts as zeros.
  [[nodiscard]] at::Tensor state_rows(std::size_t which) const;
  /// The same for one that has other rows than the parameter.
  [[nodiscard]] at::Tensor state_rows(std::size_t which, at::IntArrayRef sizes,
                                      at::ScalarType dtype) const;
  /// A tensor of the state that every rank keeps whole.
  [[nodiscard]] const at::Tensor& whole_state(std::size_t which, at::IntArrayRef sizes) const;
};

struct RowStep {
  const char* optimizer;
  Fields options;
  bool communicates = false;
};

/// Does all that must come before and after the work, which runs once for the plain parameters and
/// once for those of each world. The meeting is null unless it `communicates` and they are shards.
void step_own_rows(std::span<const StepEntry> entries, const RowStep& step,
                   c10::function_ref<void(std::span<const OwnRows>, Meeting*)> work);

}  // namespace fsdp::detail

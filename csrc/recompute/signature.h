#pragma once

// What an operator's results depend on, and what it changes.

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "recompute/digest.h"

namespace fsdp::detail::recompute {

enum class Access : std::uint8_t {
  Read,
  Update,
  Overwrite,  ///< Its old values don't matter.
  Limit,      ///< An update that changes nothing the second time, as `clamp_`.
  Statistic,  ///< A norm in training updates it, and its result doesn't depend on it.
  Unused,     ///< As that norm's momentum, or what `addmm` multiplies by zero.
};

struct Signature {
  const c10::FunctionSchema* schema = nullptr;
  Digest name = 0;
  std::vector<Access> arguments;
  std::optional<std::size_t> training_flag;  ///< Among a norm's arguments.
  std::optional<std::size_t> beta;           ///< The factor of the first argument.
  bool keeps_values = false;                 ///< It changes only a tensor's metadata.
  bool may_view = false;                     ///< Its results may be views of its first argument.
  bool may_draw = false;
  bool leaves_unset = false;  ///< As `empty`.
  bool makes_blank = false;   ///< As `empty` and `zeros`, which programs fill through a pointer.

  [[nodiscard]] Access access_to(std::size_t argument, c10::ArrayRef<c10::IValue> given) const;
};

/// It is remembered by the handle's address.
const Signature& signature_of(const c10::OperatorHandle& op);

}  // namespace fsdp::detail::recompute

#pragma once

#include <memory>
#include <vector>

#include "param/unit.h"

namespace fsdp::detail {

/// For a unit whose reductions leave frozen parameters out, or encode the gradients.
struct PackedGradients {
  /// Null if the unit's own buffer serves as well. All ranks must pass the same `trains`.
  static std::shared_ptr<const PackedGradients> of(const Unit& unit, std::vector<bool> trains);

  Form input;  ///< It has room only for the whole gradients that are sent.
  PackedForm sent;
  bool has_all = false;  ///< Whether no parameter is left out.
  /// Without a codec the pieces are all of this dtype, and a reduce-scatter can sum them.
  std::optional<at::ScalarType> dtype{};
};

}  // namespace fsdp::detail

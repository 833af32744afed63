#pragma once

// Each rank writes its own rows, so the weights are one process's only if all write alike. A
// sharded tensor therefore has a *history*: a digest of the operators, numbers and plain tensors
// that made it.

#include <cstdint>
#include <memory>
#include <vector>

#include "param/digest.h"

namespace fsdp::detail {

struct History {
  using Factors = std::vector<std::shared_ptr<const PendingDigest>>;

  std::uint64_t digest = 0;  ///< 0 for a gradient that has been zeroed.
  Factors factors{};         ///< Numbers on a device that went into it too.

  /// Blocks the host until the factors have arrived.
  [[nodiscard]] std::uint64_t with_factors() const;
};

}  // namespace fsdp::detail

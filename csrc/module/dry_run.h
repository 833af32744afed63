#pragma once

// Plays training steps through the engine's own scheduler, gatherer and reducer, on the meta
// device.

#include <fsdp/stats.h>

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "param/unit.h"

namespace fsdp::detail {

struct DryRunSpec {
  struct Member {
    std::vector<Outline> parameters;
    std::vector<bool> trains;
    UnitOptions options;
  };

  /// One thing that a forward does. Backward does them in reverse.
  struct Moment {
    enum class Kind : std::uint8_t {
      Enter,  ///< The unit's call.
      Leave,
      Use,     ///< Of one parameter.
      Lookup,  ///< The same, but backward doesn't read the parameter.
    };

    Kind kind = Kind::Use;
    UnitId unit = 0;
    std::size_t index = 0;
  };

  std::vector<Member> units;
  std::vector<Moment> forward;
  /// The optimizer's bytes for all rows of a parameter.
  std::function<std::int64_t(const Outline&)> state_bytes;
  bool steps_in_backward = false;
  std::string backend;  ///< "nccl", "gloo" or "shm".
  std::int64_t resident_budget = 0;

  [[nodiscard]] MemoryUse peaks() const;
};

}  // namespace fsdp::detail

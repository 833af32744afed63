#pragma once

#include <memory>

#include "comm/groups.h"
#include "runtime/managed.h"
#include "runtime/survey.h"

namespace fsdp::detail {

struct UnitOptions {
  MeshShape mesh;
  bool reshard_after_forward = true;

  /// A line for a meeting's purpose.
  [[nodiscard]] std::string describe() const;
};

/// Makes a unit of the modules' parameters that have none, hooks them, and marks the modules.
void adopt(const std::shared_ptr<Engine>& engine, const Roots& roots, const UnitOptions& options);

}  // namespace fsdp::detail

#pragma once

#include <memory>

#include "module/scan.h"
#include "param/managed.h"

namespace fsdp::detail {

/// Makes a unit of the modules' parameters that have none, hooks them, and marks the modules.
void adopt(const std::shared_ptr<Engine>& engine, const Roots& roots, UnitOptions options);

}  // namespace fsdp::detail

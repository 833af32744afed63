#pragma once

#include "engine/engine.h"
#include "module/scan.h"

namespace fsdp::detail {

/// Every rank gets rank 0's buffers. Beside slices that would lose what a program has made for each
/// of them, so it throws if a buffer differs along their axes. Every rank must call it.
void require_common_buffers(Engine& engine, const Roots& roots, const Ignored& ignored);

}  // namespace fsdp::detail

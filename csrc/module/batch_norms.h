#pragma once

// Marks the BatchNorm modules of a tree, so that the trap synchronizes their statistics.

#include <memory>

#include "module/scan.h"

namespace fsdp::detail {

/// Throws for a BatchNorm that holds no tensor by which the trap could know it.
void check_synchronizable(const Roots& roots, const Ignored& ignored, int rank);

/// Once the modules are sharded.
void synchronize_batch_norms(const std::shared_ptr<Engine>& engine, const Roots& roots);

}  // namespace fsdp::detail

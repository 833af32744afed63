#pragma once

#include <fsdp/comm_hook.h>

#include <cstddef>
#include <memory>

#include "runtime/memory.h"
#include "runtime/unit.h"

namespace fsdp::detail {

/// What a comm hook gets for one segment of a unit's inbox. When it is destroyed, it waits for any
/// collective that the hook left behind.
std::unique_ptr<GradBucket> make_bucket(const Unit& unit, Memory& memory, at::Tensor gradient,
                                        std::size_t segment);

}  // namespace fsdp::detail

#pragma once

// Stops ranks that update a trainable parameter outside every unit, each from its own batches.

#include "dispatch/call/trapped_call.h"

namespace fsdp::detail {

/// Before an operator that writes.
void note_stray_writes(const TrappedCall& call);

/// Before a write to shards that passes no trap.
void note_shard_write(Engine& engine);

}  // namespace fsdp::detail

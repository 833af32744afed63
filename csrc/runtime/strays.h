#pragma once

// A *stray* is a leaf outside every unit that a backward of the sharded model gave a gradient. It
// may be an input, or a parameter that each rank would train apart. So it gets the trap's key until
// the next backward. If it is updated along with the shards, the ranks compare it.

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "runtime/trapped_call.h"

namespace fsdp::detail {

/// At the end of a backward, with its leaves. It ends the watch on the engine's earlier strays.
void watch_strays(const std::shared_ptr<Engine>& engine, const std::vector<at::Tensor>& leaves);

/// Before an operator that writes.
void note_stray_writes(const TrappedCall& call);

/// Before a write to shards that passes no trap.
void note_shard_write(Engine& engine);

}  // namespace fsdp::detail

#pragma once

// A *stray* is a leaf outside every unit that a backward of the sharded model gave a gradient. It
// may be an input, or a parameter that each rank would train apart. So it gets the trap's key until
// the next backward. If it is updated along with the shards, the ranks compare it.

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include <c10/util/FunctionRef.h>
#include "param/unit.h"

namespace fsdp::detail {

class Engine;

struct Stray {
  WeakTensor leaf;
  std::weak_ptr<Engine> engine;
  bool is_updated = false;
  bool follows_shards = false;  ///< They have been written since its backward.
  bool is_compared = false;
};

/// At the end of a backward, with its leaves. It ends the watch on the engine's earlier strays.
void watch_strays(const std::shared_ptr<Engine>& engine, const std::vector<at::Tensor>& leaves);

[[nodiscard]] bool are_strays_watched();

/// Of all engines, under a lock.
void for_each_stray(c10::function_ref<void(Stray&)> visit);

}  // namespace fsdp::detail

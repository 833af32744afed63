#pragma once

// Neighbouring shards lie end to end, and so do their gradients. One operator can take such a *run*
// as one flat tensor, where the program sees many.

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <span>

#include "param/managed.h"

namespace fsdp::detail {

/// Whether both are contiguous and of one kind, and the second starts where the first ends.
bool is_followed_by(const at::Tensor& first, const at::Tensor& second);

/// A plain, flat tensor of `count` elements that starts where `first` does. It owns nothing.
at::Tensor run_from(const at::Tensor& first, std::int64_t count);

/// If the tensor is a shard that has values and a finished gradient that is cut alike, what it
/// belongs to. Else null, and the trap must judge any operator on it.
const Managed* find_updatable(const at::Tensor& tensor);

/// Runs work that updates such shards behind the trap's back, and does for it what the trap would.
/// Each has the digest of its update. The work runs in a `PlainScope`, and can't be captured in a
/// CUDA graph: the refusal names the optimizer.
struct ShardUpdate {
  at::Tensor shard;
  History history;
};
void update_shards(const char* optimizer, std::span<const ShardUpdate> updates,
                   c10::function_ref<void()> work);

}  // namespace fsdp::detail

#pragma once

// BatchNorm over the batches of all ranks. The trap sees `batch_norm` through its weight, or where
// it has none, through its running mean.

#include <memory>
#include <optional>
#include <string>

#include "dispatch/call/trapped_call.h"

namespace fsdp::detail {

struct SyncedNorm {
  std::shared_ptr<Engine> engine;
  std::string name;
};

/// Lets the trap see a BatchNorm that has no sharded weight.
void mark_running_mean(const at::Tensor& mean, SyncedNorm norm);

/// Null unless it is the running mean that marks a BatchNorm.
const SyncedNorm* find_synced_buffer(const at::TensorBase& tensor);

/// For a call of `batch_norm`. Set if it takes its statistics from the batches of all ranks. With
/// gradients off that takes a vote, since a rank may be sampling alone.
std::optional<SyncedNorm> synced_norm_of(const TrappedCall& call);

/// Every rank must come, in forward and in backward.
void run_synchronized(const TrappedCall& call, const SyncedNorm& norm);

}  // namespace fsdp::detail

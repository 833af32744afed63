#pragma once

// Ready-made hooks for `ShardedModule::register_comm_hook`.

#include <fsdp/comm_hook.h>

namespace fsdp::default_comm_hooks {

/// Reduce-scatters the gradients, which is what libfsdp does without a hook.
GradFuture reduce_scatter_hook(GradBucket& bucket);

/// Gives the same result by all-reducing the whole bucket and keeping this rank's piece.
GradFuture all_reduce_hook(GradBucket& bucket);

/// Sends the gradients as fp16, which halves the bytes of fp32. The ranks first agree on a scale at
/// which the sum can't overflow. Gradients that have 16 bits already are sent as they are.
GradFuture fp16_compress_hook(GradBucket& bucket);

/// Sends the gradients as bf16, which halves the bytes of fp32 and keeps its range, with 8 bits of
/// precision. Gradients that have 16 bits already are sent as they are.
GradFuture bf16_compress_hook(GradBucket& bucket);

}  // namespace fsdp::default_comm_hooks

#pragma once

#include <fsdp/comm_hook.h>

namespace fsdp::default_comm_hooks {

/// What the engine does without a hook.
GradFuture reduce_scatter_hook(GradBucket& bucket);

/// The same result from an all-reduce of the whole bucket.
GradFuture all_reduce_hook(GradBucket& bucket);

/// Sends half the bytes of fp32. The ranks first agree on a power of two that brings the largest
/// possible sum just inside fp16's range, so nothing overflows at any world size.
GradFuture fp16_compress_hook(GradBucket& bucket);

/// Sends half the bytes of fp32, with the range of fp32 and 8 bits of precision.
GradFuture bf16_compress_hook(GradBucket& bucket);

}  // namespace fsdp::default_comm_hooks

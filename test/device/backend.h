#pragma once

#include "compat/backends.h"

namespace fsdp::sim {

/// A c10d backend for the test device that behaves as ProcessGroupNCCL does, and as badly as that
/// may. A Gloo group moves the data.
///
/// - A collective runs on the group's own stream, after the current one. `wait()` blocks only the
///   current stream. A synchronous call returns no Work, and with FSDP_TEST_NULL_WORK so does one
///   call in eight.
/// - Outputs are NaN at first, and inputs are read only after a seeded random delay.
/// - It takes only tensors of one device, and refuses two ranks on one device unless they have
///   different values of NCCL_HOSTID. It enforces NCCL's rules for sizes, dtypes and overlap.
/// - If a peer is gone, a collective neither ends nor throws. `abort()` ends it, with half a
/// result.
///   Otherwise the process is aborted at the timeout.
///
/// Without a device it binds to that of its first collective.
compat::Backend create_backend(const compat::GroupSpec& spec, std::optional<c10::Device> device);

/// How many of the groups that libfsdp has made are neither shut down nor aborted.
int open_groups();

}  // namespace fsdp::sim

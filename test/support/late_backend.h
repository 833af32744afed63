#pragma once

#include "compat/backends.h"

namespace fsdp::test {

/// A backend that behaves as badly as NCCL may, over a Gloo group that moves the data.
///
/// - It fills a collective's outputs with NaN, and reads its inputs only after a seeded random
/// delay.
/// - To the Checker, it runs on a stream of its own, and `wait()` orders only the current stream.
/// - Now and then it runs on the current stream instead, and returns no Work.
/// - It throws if a call breaks NCCL's rules for sizes, dtypes or overlap, or our own for
/// alignment.
compat::Backend late_backend(compat::Backend gloo, bool may_return_no_work);

}  // namespace fsdp::test

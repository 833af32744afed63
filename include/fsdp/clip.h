#pragma once

#include <fsdp/module_ref.h>

namespace fsdp {

/// Scales the module's gradients so that their norm over all ranks is at most `max_norm`, and
/// returns the norm from before the scaling. The result is on the device, and the host doesn't wait
/// for it. `norm_type` is any positive p, or infinity. A tied weight counts once. Every rank must
/// call it, and it throws `UsageError` if gradients from `no_sync` are not reduced yet.
at::Tensor clip_grad_norm(ModuleRef module, double max_norm, double norm_type = 2.0);

}  // namespace fsdp

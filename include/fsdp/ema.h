#pragma once

#include <fsdp/module_ref.h>

namespace fsdp {

/// Updates an exponential moving average of the weights: `average = decay * average + (1 - decay) *
/// model`. Buffers are copied, and a `decay` of 0 copies everything. `average` must be a second
/// instance of the model that is sharded in the same way, or the call throws `UsageError`. Every
/// rank must call it.
void update_ema(ModuleRef average, ModuleRef model, double decay);

}  // namespace fsdp

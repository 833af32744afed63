#pragma once

#include <fsdp/module_ref.h>

namespace fsdp {

/// Sets `average = decay * average + (1 - decay) * model`, shard by shard, and copies the buffers.
/// A decay of 0 makes a copy. `average` is a second instance of the model, sharded in the same way.
/// Every rank must call it.
void update_ema(ModuleRef average, ModuleRef model, double decay);

}  // namespace fsdp

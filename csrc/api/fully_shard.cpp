#include <fsdp/fully_shard.h>

#include "runtime/adopt.h"
#include "runtime/engine.h"

namespace fsdp {

void ShardedModule::unshard() const {
  if (const auto owner = unit_.lock()) {
    owner->engine().unshard(owner->unit());
  }
}

void ShardedModule::reshard() const {
  if (const auto owner = unit_.lock()) {
    owner->engine().reshard(owner->unit());
  }
}

bool ShardedModule::is_unsharded() const {
  const auto owner = unit_.lock();
  return owner && owner->engine().is_unsharded(owner->unit());
}

ShardedModule fully_shard(ModuleRef module, const ShardOptions& options) {
  const World world = options.world ? *options.world : init();
  return ShardedModule(detail::adopt(world.engine(), *module, options.reshard_after_forward));
}

}  // namespace fsdp

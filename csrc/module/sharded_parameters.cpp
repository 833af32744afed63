#include "module/sharded_parameters.h"

#include <unordered_set>

#include "engine/engine.h"
#include "support/fail.h"

namespace fsdp::detail {

ShardedParameters sharded_parameters(const torch::nn::Module& module, const char* caller,
                                     Intent intent) {
  ShardedParameters result;
  std::unordered_set<const c10::TensorImpl*> seen;
  for (const auto& item : module.named_parameters()) {
    if (!seen.insert(item->unsafeGetTensorImpl()).second) {
      continue;
    }
    const Managed* const managed = find_parameter(item.value());
    if (managed != nullptr && managed->engine->pager().is_lent(*managed->unit)) {
      fail("{} can't be used inside a FullParameters scope, which holds '{}'", caller, item.key());
    }
    if (managed == nullptr ? item->requires_grad() && !is_ignored(*item)
                           : managed->role == Role::Handle) {
      fail(
          "{}: parameter '{}' is in no unit, so the ranks don't train it together. Call "
          "fully_shard "
          "on the root module, and don't replace the parameter with to(), set_data or torch::load "
          "afterwards.",
          caller, item.key());
    }
    if (managed != nullptr) {
      if (result.engine && result.engine != managed->engine) {
        fail(
            "{}: parameter '{}' is sharded in another world than those before it. Call it on each "
            "part.",
            caller, item.key());
      }
      result.engine = managed->engine;
      check_attached(*managed->unit, managed->index, result.engine->rank());
      if (intent == Intent::Read) {
        managed->unit->require_values(managed->index);
      }
      result.description += fmt::format("\n'{}' of unit {}", item.key(), managed->unit->id());
    }
    result.entries.push_back({.tensor = item.value(), .managed = managed});
  }
  if (!result.engine) {
    fail("{}: {} has no sharded parameters. Call fully_shard on it first.", caller, module.name());
  }
  return result;
}

}  // namespace fsdp::detail

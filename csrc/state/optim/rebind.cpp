#include <fsdp/parameters.h>
#include <fsdp/state_dict.h>

#include <utility>

#include "runtime/managed.h"
#include "state/optim/adapters.h"
#include "support/fail.h"

namespace fsdp {
namespace {

using Replacements = std::vector<std::pair<at::Tensor*, at::Tensor>>;

void plan_cut(torch::optim::Optimizer& optimizer, const at::Tensor& handle, const at::Tensor& shard,
              Replacements& fields) {
  const auto state = optimizer.state().find(handle.unsafeGetTensorImpl());
  if (state == optimizer.state().end()) {
    return;
  }
  for (const auto& [name, field] : detail::adapter_for(optimizer).state(*state->second)) {
    auto* const* const tensor = std::get_if<at::Tensor*>(&field);
    if (tensor != nullptr && (*tensor)->defined() && (*tensor)->sizes() == handle.sizes()) {
      fields.emplace_back(*tensor, shard_tensor(**tensor, shard));
    }
  }
}

}  // namespace

void rebind_optimizer(torch::optim::Optimizer& optimizer) {
  auto& states = optimizer.state();
  // First all that can throw.
  Replacements fields;
  Replacements entries;
  bool any_managed = false;
  for (auto& group : optimizer.param_groups()) {
    for (at::Tensor& entry : group.params()) {
      const detail::Managed* const managed = detail::find_parameter(entry);
      any_managed |= managed != nullptr;
      if (managed == nullptr || managed->role != detail::Role::Handle) {
        continue;
      }
      const at::Tensor shard = managed->parameter().shard.lock();
      if (!shard.defined()) {
        detail::fail("rebind_optimizer: the model of parameter '{}' is gone", managed->name());
      }
      entries.emplace_back(&entry, shard);
      plan_cut(optimizer, entry, shard, fields);
    }
  }
  if (!any_managed) {
    detail::fail(
        "rebind_optimizer: the optimizer has no sharded parameter. Call fully_shard first.");
  }
  for (auto& [field, rows] : fields) {
    *field = std::move(rows);
  }
  for (auto& [entry, shard] : entries) {
    if (const auto state = states.find(entry->unsafeGetTensorImpl()); state != states.end()) {
      auto moved = std::move(state->second);
      states.erase(state);
      states[shard.unsafeGetTensorImpl()] = std::move(moved);
    }
    *entry = std::move(shard);
  }
}

}  // namespace fsdp

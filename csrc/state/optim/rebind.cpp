#include <fsdp/parameters.h>

#include <utility>

#include "param/rows.h"
#include "state/optim/adapters.h"
#include "support/fail.h"

namespace fsdp {

void detail::cut_whole_state(torch::optim::Optimizer& optimizer) {
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      const Managed* const managed = find_parameter(parameter);
      const auto state = optimizer.state().find(parameter.unsafeGetTensorImpl());
      if (managed == nullptr || state == optimizer.state().end() || !state->second) {
        continue;
      }
      for (const auto& [name, field] : adapter_for(optimizer).state(*state->second)) {
        auto* const* const tensor = std::get_if<at::Tensor*>(&field);
        if (tensor != nullptr && (*tensor)->defined() && !find_by_storage(**tensor) &&
            (*tensor)->sizes() == parameter.sizes()) {
          **tensor = sharded_copy(**tensor, *managed);
        }
      }
    }
  }
}

void rebind_optimizer(torch::optim::Optimizer& optimizer) {
  // First all that can throw.
  std::vector<std::pair<at::Tensor*, at::Tensor>> entries;
  bool any_managed = false;
  for (auto& group : optimizer.param_groups()) {
    for (at::Tensor& entry : group.params()) {
      const detail::Managed* const managed = detail::find_parameter(entry);
      any_managed |= managed != nullptr;
      if (managed != nullptr && managed->role == detail::Role::Handle &&
          !entries.emplace_back(&entry, managed->parameter().shard.lock()).second.defined()) {
        detail::fail("rebind_optimizer: the model of parameter '{}' is gone", managed->name());
      }
    }
  }
  if (!any_managed) {
    detail::fail(
        "rebind_optimizer: the optimizer has no sharded parameter. Call fully_shard first.");
  }
  detail::cut_whole_state(optimizer);
  auto& states = optimizer.state();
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

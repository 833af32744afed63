#include <fsdp/hooks.h>

#include <ranges>

#include "api/controls.h"
#include "compat/autograd.h"
#include "dispatch/handle_ops/precision.h"
#include "engine/engine.h"
#include "module/records.h"
#include "support/fail.h"

namespace fsdp {
namespace detail {
namespace {

template <typename Hook>
using HookTable = std::map<std::uint64_t, std::shared_ptr<Hook>> ModuleRecord::*;

template <typename Hook>
HookHandle add_hook(torch::nn::Module& module, HookTable<Hook> table, Hook hook) {
  if (!hook) {
    fail("the hook for {} is an empty function", module.name());
  }
  const auto record = make_record(module);
  const std::scoped_lock lock(record->hooks_mutex);
  const std::uint64_t id = record->next_hook++;
  ((*record).*table)[id] = std::make_shared<Hook>(std::move(hook));
  return HookHandle([weak = std::weak_ptr(record), table, id] {
    if (const auto alive = weak.lock()) {
      const std::scoped_lock removing(alive->hooks_mutex);
      ((*alive).*table).erase(id);
    }
  });
}

void cast_all(const TensorSlots& slots, std::optional<at::ScalarType> dtype) {
  for (at::Tensor* const slot : slots) {
    if (slot->defined() && cast_dtype(slot->scalar_type(), dtype) != slot->scalar_type()) {
      *slot = slot->to(cast_dtype(slot->scalar_type(), dtype));
    }
  }
}

TensorList read(const TensorSlots& slots) {
  TensorList tensors;
  for (const at::Tensor* const slot : slots) {
    tensors.push_back(*slot);
  }
  return tensors;
}

}  // namespace

// Keeps units gathered for raw pointers. It doesn't keep them alive.
// NOLINTNEXTLINE(misc-use-internal-linkage): it is a member of CallScope::State.
class Boundary {
 public:
  explicit Boundary(const ShardedModule::Units& units) {
    try {
      for (const auto& owner : lock_all(units)) {
        owner->engine().pager().hold(owner->unit(), Gatherer::Holder::Call);
        held_.emplace_back(owner);
      }
    } catch (...) {
      end();
      throw;
    }
  }

  void end() {
    for (const auto& owner : lock_all(std::exchange(held_, {}))) {
      owner->engine().pager().let_go(owner->unit(), Gatherer::Holder::Call);
    }
  }

 private:
  ShardedModule::Units held_;
};

struct CallScope::State {
  // A hook may remove hooks, or add some, so the call runs those that were there when it got here.
  template <typename Hook, typename... Inputs>
  TensorList run(HookTable<Hook> table, const TensorSlots& slots, const Inputs&... inputs) {
    std::unique_lock lock(record->hooks_mutex);
    const auto hooks = (*record).*table;
    lock.unlock();
    TensorList tensors = read(slots);
    for (const auto& hook : std::views::values(hooks)) {
      (*hook)(*module, inputs..., tensors);
      if (tensors.size() != slots.size()) {
        fail("a hook on {} left {} tensors in a list of {}. It may only replace them.",
             describe_module(*module, record->path), tensors.size(), slots.size());
      }
    }
    for (std::size_t i = 0; i < slots.size(); ++i) {
      *slots[i] = tensors[i];
    }
    return tensors;
  }

  torch::nn::Module* module;
  std::shared_ptr<ModuleRecord> record;
  compat::NewNodes nodes{};
  Boundary boundary{record->boundary};
  TensorList inputs{};
  std::unique_ptr<ActivationScope> activations{};
};

CallScope::CallScope(torch::nn::Module& module) {
  if (auto record = find_record(module)) {
    state_ = std::make_unique<State>(State{.module = &module, .record = std::move(record)});
    if (state_->record->precision.param_dtype) {
      state_->activations = std::make_unique<ActivationScope>(Activations::Cast);
    }
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): only a check on a count or a device can fail.
CallScope::~CallScope() {
  if (state_) {
    state_->boundary.end();
  }
}

void CallScope::cast_input(int position, const TensorSlots& tensors) {
  if (state_) {
    const MixedPrecisionPolicy& policy = state_->record->precision;
    if (policy.cast_forward_inputs && std::ranges::count(policy.exempt_inputs, position) == 0) {
      cast_all(tensors, policy.param_dtype);
    }
  }
}

void CallScope::cast_output(const TensorSlots& tensors) {
  if (state_) {
    state_->activations.reset();
    cast_all(tensors, state_->record->precision.output_dtype);
  }
}

void CallScope::before(const TensorSlots& inputs) {
  if (state_) {
    state_->inputs = state_->run(&ModuleRecord::pre_hooks, inputs);
  }
}

void CallScope::after(const TensorSlots& outputs) {
  if (!state_) {
    return;
  }
  const TensorList results = state_->run(&ModuleRecord::hooks, outputs, state_->inputs);
  if (!state_->record->boundary.empty()) {
    // If the node throws, the hold lasts until the next write or end of backward.
    compat::around_custom_nodes(results, state_->nodes, [units = state_->record->boundary] {
      return [boundary = Boundary(units)]() mutable { boundary.end(); };
    });
  }
}

}  // namespace detail

HookHandle register_forward_pre_hook(ModuleRef module, ForwardPreHook hook) {
  return detail::add_hook(*module, &detail::ModuleRecord::pre_hooks, std::move(hook));
}

HookHandle register_forward_hook(ModuleRef module, ForwardHook hook) {
  return detail::add_hook(*module, &detail::ModuleRecord::hooks, std::move(hook));
}

}  // namespace fsdp

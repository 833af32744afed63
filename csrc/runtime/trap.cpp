#include "runtime/trap.h"

#include <c10/core/GradMode.h>
#include <c10/util/SmallVector.h>
#include <fsdp/local_scope.h>

#include <algorithm>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "compat/dispatch.h"
#include "runtime/deferred.h"
#include "runtime/engine.h"
#include "runtime/handle_write.h"
#include "runtime/managed.h"
#include "runtime/op_traits.h"
#include "support/fail.h"

namespace fsdp::detail {
namespace {

using Arguments = std::span<c10::IValue>;

struct Operand {
  at::Tensor tensor;  // Keeps `managed` alive while the operator consumes its arguments.
  const Managed* managed = nullptr;
  bool written = false;

  [[nodiscard]] bool is_handle() const { return managed->role == Role::Handle; }
};

using Operands = c10::SmallVector<Operand, 4>;

template <typename Visit>
void for_each_keyed(Arguments arguments, const OpTraits& traits, Visit visit) {
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const auto visit_value = [&](const c10::IValue& value) {
      if (value.isTensor() && compat::is_keyed(value.toTensor())) {
        visit(value.toTensor(), traits.access[i] == Access::Write);
      }
    };
    if (traits.access[i] != Access::None && arguments[i].isList()) {
      std::ranges::for_each(arguments[i].toListRef(), visit_value);
    } else if (traits.access[i] != Access::None) {
      visit_value(arguments[i]);
    }
  }
}

Operands find_operands(Arguments arguments, const OpTraits& traits) {
  Operands operands;
  for_each_keyed(arguments, traits, [&](const at::Tensor& tensor, bool written) {
    if (const Managed* const managed = find_by_storage(tensor)) {
      operands.push_back({tensor, managed, written});
    }
  });
  return operands;
}

[[noreturn]] void refuse(const c10::OperatorHandle& op, const Managed& managed, const char* why) {
  fail_on(managed.engine->rank(), "{} on {}parameter '{}' {}", op.schema().name(),
          managed.role == Role::Gradient ? "the gradient of " : "", managed.name(), why);
}

// A gradient must flow to the handle, so what autograd records acts on the whole parameter.
bool means_whole(const at::Tensor& tensor, const Managed& managed, const OpTraits& traits) {
  return managed.role == Role::Shard &&
         (traits.recurrent || (traits.returns_data && c10::GradMode::is_enabled() &&
                               tensor.requires_grad() && !LocalScope::is_active()));
}

void substitute_handles(const c10::OperatorHandle& op, const OpTraits& traits, Arguments arguments,
                        std::vector<std::pair<at::Tensor, at::Tensor>>& swapped) {
  const auto whole = [&](const c10::IValue& value) -> c10::IValue {
    const Managed* const managed = value.isTensor() ? find_by_storage(value.toTensor()) : nullptr;
    if (managed == nullptr || !means_whole(value.toTensor(), *managed, traits)) {
      return value;
    }
    if (!value.toTensor().is_same(managed->parameter().shard.lock())) {
      refuse(op, *managed,
             "would give a gradient to a view of one rank's rows. Use the module's member tensor.");
    }
    return swapped.emplace_back(managed->parameter().handle.lock(), value.toTensor()).first;
  };
  for (c10::IValue& argument : arguments) {
    if (argument.isList()) {
      c10::impl::GenericList list = argument.toList().copy();
      for (std::size_t i = 0; i < list.size(); ++i) {
        list.set(i, whole(list.get(i)));
      }
      argument = list;
    } else {
      argument = whole(argument);
    }
  }
}

// Keeps the operands' units resident, and their memory in stream order, while an operator runs.
class Use {
 public:
  Use() = default;
  Use(const Use&) = delete;
  Use& operator=(const Use&) = delete;

  ~Use() {
    for (const auto& [managed, full] : pinned_) {
      managed->engine->end_use(*managed->unit);
    }
    for (const auto& engine : local_) {
      engine->end_local();
    }
  }

  const Buffer& pin(const Managed& managed) {
    for (const auto& [other, full] : pinned_) {
      if (other->unit == managed.unit) {
        return *full;
      }
    }
    const Buffer& full = managed.engine->begin_use(*managed.unit);
    pinned_.emplace_back(&managed, &full);
    return full;
  }

  void touch(const Managed& managed, bool written) {
    const bool writes_shard = written && managed.role == Role::Shard;
    const bool known = std::ranges::find(local_, managed.engine) != local_.end();
    if (!known || writes_shard) {
      managed.engine->begin_local(writes_shard);
    }
    if (!known) {
      local_.push_back(managed.engine);
    }
  }

  void await(const at::Tensor& tensor) {
    if (auto engine = await_if_deferred(tensor)) {
      local_.push_back(std::move(engine));
    }
  }

 private:
  c10::SmallVector<std::pair<const Managed*, const Buffer*>, 2> pinned_;
  c10::SmallVector<std::shared_ptr<Engine>, 1> local_;
};

// Under `no_sync` a `.grad` lacks part of its sum. It may be zeroed, and nothing else.
void check_reduced(const c10::OperatorHandle& op, const Operand& operand) {
  const Managed& managed = *operand.managed;
  const auto& unreduced = managed.parameter().unreduced_gradient;
  const at::Tensor grad = unreduced ? unreduced->lock() : at::Tensor();
  if (!grad.defined() || !grad.is_alias_of(operand.tensor)) {
    return;
  }
  if (!op.schema().name().ends_with("zero_") || operand.tensor.numel() != grad.numel()) {
    refuse(op, managed,
           "would miss what is not reduced yet. The last backward before this must run outside "
           "no_sync, with gradient sync and the all-reduce on.");
  }
  managed.engine->forget_unreduced(*managed.unit, managed.index);
}

void run_on_data(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack,
                 const OpTraits& traits, const Operands& operands) {
  Use use;
  for_each_keyed(std::span(*stack).last(traits.access.size()), traits,
                 [&](const at::Tensor& tensor, bool /*written*/) { use.await(tensor); });
  std::vector<HandleWrite> writes;
  for (const Operand& operand : operands) {
    const Managed& managed = *operand.managed;
    if (managed.role == Role::Gradient) {
      check_reduced(op, operand);
    } else if (operand.is_handle()) {
      const Buffer& full = use.pin(managed);
      if (operand.written && !managed.engine->is_lent(*managed.unit)) {
        writes.emplace_back(managed, full);
      }
    }
  }
  // After the pins: a gather that began later would race with a write to a shard.
  for (const Operand& operand : operands) {
    if (!operand.is_handle()) {
      use.touch(*operand.managed, operand.written);
    }
  }
  compat::redispatch(op, keys, stack);
  for (HandleWrite& write : writes) {
    write.commit();
  }
}

// Once the operator's own pins are gone.
void finish_writes(const c10::OperatorHandle& op, const Operands& operands) {
  for (const Operand& operand : operands) {
    const Managed& managed = *operand.managed;
    if (!operand.written || managed.role == Role::Gradient) {
      continue;
    }
    if (managed.role != Role::Replicated) {
      managed.engine->resume_calls();
    } else if (op.hasTag(at::Tag::nondeterministic_seeded) &&
               !managed.engine->is_lent(*managed.unit)) {
      share_random_fill(managed);
    }
  }
}

void run(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack,
         const OpTraits& traits, const Operands& operands) {
  const auto* const local =
      std::ranges::find_if(operands, [](const Operand& o) { return o.managed->is_partial(); });
  if (traits.kind == OpKind::Rebind) {
    for (const Operand& operand : operands) {
      if (operand.managed->role != Role::Gradient) {
        refuse(op, *operand.managed,
               "would cut it off from its unit. Load or resize it before fully_shard, or write to "
               "it with copy_.");
      }
    }
  } else if (local != operands.end() && !LocalScope::is_active()) {
    if (traits.kind == OpKind::Whole ||
        (traits.kind == OpKind::View &&
         picks_rows(op, torch::jit::last(*stack, traits.access.size())))) {
      refuse(
          op, *local->managed,
          "would act on this rank's rows as if they were all. Use fsdp::clip_grad_norm for "
          "gradient norms, the module's member tensor or fsdp::full_state_dict for whole weights, "
          "or an fsdp::LocalScope if the rows are what you mean.");
    }
    if (traits.kind == OpKind::Composite) {
      compat::decompose(op, keys, stack);
      return;
    }
  }
  if (traits.kind == OpKind::View) {
    compat::redispatch(op, keys, stack);
  } else {
    run_on_data(op, keys, stack, traits, operands);
    finish_writes(op, operands);
  }
}

void trap(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const OpTraits& traits = traits_of(op);
  if (traits.kind == OpKind::Metadata) {
    compat::redispatch(op, keys, stack);
    return;
  }
  const Arguments arguments = std::span(*stack).last(traits.access.size());
  const Operands operands = find_operands(arguments, traits);
  if (traits.kind == OpKind::Repack && !operands.empty()) {
    torch::jit::drop(*stack, arguments.size());
    stack->emplace_back(at::Tensor());  // The packed buffer, which no caller reads.
    return;
  }
  if (std::ranges::none_of(operands, [&](const Operand& operand) {
        return means_whole(operand.tensor, *operand.managed, traits);
      })) {
    run(op, keys, stack, traits, operands);
    return;
  }
  std::vector<std::pair<at::Tensor, at::Tensor>> swapped;
  substitute_handles(op, traits, arguments, swapped);
  run(op, keys, stack, traits, find_operands(arguments, traits));
  // A `to` that changes nothing returns its argument, which `Module::to` then stores in the shard.
  for (const auto& [handle, shard] : swapped) {
    if (op.schema().name() == "aten::to" && stack->back().toTensor().is_same(handle)) {
      stack->back() = shard;
    }
  }
}

}  // namespace

void install_trap() {
  static std::once_flag once;
  std::call_once(once, compat::register_trap, &trap);
}

}  // namespace fsdp::detail

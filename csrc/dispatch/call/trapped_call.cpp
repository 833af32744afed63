#include "dispatch/call/trapped_call.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "compat/dispatch.h"
#include "engine/engine.h"
#include "support/fail.h"

namespace fsdp::detail {

bool Operand::is_the_shard() const {
  return has_role(Role::Shard) && tensor.is_same(managed->parameter().shard.lock());
}

TrappedCall::TrappedCall(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                         torch::jit::Stack& stack, const OpTraits& traits)
    : op_(&op), keys_(keys), stack_(&stack), traits_(&traits) {
  const std::span<const c10::IValue> values = arguments();
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (traits.access[i] != Access::None) {
      for_each_tensor(values[i], [&](const at::Tensor& tensor, int position) {
        operands_.push_back(
            {tensor, find_by_storage(tensor), traits.access[i] == Access::Write, i, position});
      });
    }
  }
}

c10::IValue TrappedCall::argument(const char* name) const {
  const auto index = op_->schema().argumentIndexWithName(name);
  return index ? arguments()[*index] : c10::IValue();
}

bool TrappedCall::is_recorded() const {
  return traits_->returns_data && traits_->kind != OpKind::Like && c10::GradMode::is_enabled() &&
         std::ranges::any_of(operands_, [](const Operand& o) { return o.tensor.requires_grad(); });
}

void TrappedCall::pass_instead(const Operand& operand, at::Tensor tensor) {
  has_moved_ |= tensor.device().type() != operand.tensor.device().type();
  c10::IValue& argument = arguments()[operand.argument];
  if (operand.position < 0) {
    argument = std::move(tensor);
    return;
  }
  if (argument.use_count() > 1) {  // The list is the caller's.
    argument = argument.toList().copy();
  }
  argument.toList().set(operand.position, std::move(tensor));
}

void TrappedCall::replace(std::size_t operand, const at::Tensor& tensor) {
  Operand& old = operands_[operand];
  pass_instead(old, tensor);
  old.tensor = tensor;
  old.managed = find_by_storage(old.tensor);
}

void TrappedCall::redispatch() const {
  const c10::impl::ExcludeDispatchKeyGuard untrapped(compat::kTrapKey);
  decompose();
}

void TrappedCall::redispatch_below_autograd() const {
  has_moved_ ? redispatch() : compat::redispatch_below_autograd(*op_, keys_, stack_);
}

// The keys name the first operands' device, and would run a CPU kernel on an offloaded shard's
// handle.
void TrappedCall::decompose() const {
  has_moved_ ? op_->callBoxed(stack_) : compat::decompose(*op_, keys_, stack_);
}

void TrappedCall::finish_with(const at::Tensor& result) const {
  torch::jit::drop(*stack_, traits_->access.size());
  stack_->emplace_back(result);
}

void TrappedCall::finish_with_all(const torch::jit::Stack& results) const {
  torch::jit::drop(*stack_, traits_->access.size());
  stack_->insert(stack_->end(), results.begin(), results.end());
}

void TrappedCall::refuse(const Managed& managed, std::string_view why) const {
  fail_on(managed.engine->rank(), "{} on {} {}", name(), managed.describe(), why);
}

}  // namespace fsdp::detail

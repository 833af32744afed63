#include "runtime/shard_ops/formula.h"

#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <vector>

#include "runtime/engine.h"
#include "runtime/precision.h"

namespace fsdp::detail {

struct Formula {
  /// A sharded operand. It keeps neither rows nor the model alive.
  struct Source {
    std::size_t argument;
    compat::Geometry view;
    WeakTensor handle;
    std::shared_ptr<const Formula> formula;  ///< If there is no handle.
  };

  c10::OperatorHandle op;
  torch::jit::Stack arguments;
  std::vector<Source> sources{};
  std::int64_t epoch = 0;
  std::size_t operators = 1;

  // NOLINTNEXTLINE(misc-no-recursion): `operators` is bounded.
  [[nodiscard]] bool has_handles() const {
    return std::ranges::all_of(sources, [](const Source& source) {  // NOLINT(misc-no-recursion)
      return source.formula ? source.formula->has_handles() : source.handle.lock().defined();
    });
  }

  // NOLINTNEXTLINE(misc-no-recursion): the same.
  [[nodiscard]] at::Tensor evaluate() const {
    torch::jit::Stack stack = arguments;
    for (const Source& source : sources) {
      stack[source.argument] =
          source.view.over(source.formula ? source.formula->evaluate() : source.handle.lock());
    }
    op.callBoxed(stack);
    const at::Tensor& result = stack.front().toTensor();
    const compat::Geometry& order = sources.front().view;
    return result.strides() == order.strides
               ? result
               : at::empty_strided(order.sizes, order.strides, result.options()).copy_(result);
  }
};

bool follows_from_shards(const Managed& managed) {
  const Formula* const formula = managed.contents.formula.get();
  return managed.role == Role::Shard ||
         (formula != nullptr && formula->epoch == managed.engine->epoch() &&
          formula->has_handles());
}

std::shared_ptr<const Formula> formula_of(const TrappedCall& call) {
  constexpr std::size_t kMaxOperators = 32;
  const auto suits = [](const Operand& operand) {
    if (operand.position >= 0 || (operand.written && operand.argument > 0)) {
      return false;
    }
    if (!operand.is_sharded()) {
      return operand.tensor.numel() == 1 && operand.tensor.is_cpu();
    }
    // Through a local tensor the program could change a shard unseen.
    const Managed& managed = *operand.managed;
    return managed.is_split() && follows_from_shards(managed) &&
           (managed.role != Role::Shard ||
            (!operand.written && managed.contents.rows.storage().use_count() == 1));
  };
  if (!std::ranges::all_of(call.operands(), suits) || call.op().schema().returns().size() != 1) {
    return nullptr;
  }
  Formula formula{.op = call.op(), .arguments = {call.arguments().begin(), call.arguments().end()}};
  for (const Operand& operand : call.operands()) {
    const Managed* const managed = operand.managed;
    c10::IValue& argument = formula.arguments[operand.argument];
    if (!operand.is_sharded()) {
      const bool is_number = operand.tensor.unsafeGetTensorImpl()->is_wrapped_number();
      argument = is_number ? operand.tensor : operand.tensor.detach().clone();
      continue;
    }
    argument = {};
    const auto& inner = managed->contents.formula;
    formula.sources.push_back({operand.argument, compat::Geometry(operand.tensor),
                               managed->unit->exact()[managed->index].handle, inner});
    formula.epoch = managed->engine->epoch();
    formula.operators += inner ? inner->operators : 0;
  }
  return formula.operators > kMaxOperators ? nullptr
                                           : std::make_shared<Formula>(std::move(formula));
}

at::Tensor evaluate_formula(const at::Tensor& tensor, const Managed& managed) {
  const c10::NoGradGuard no_grad;
  const ActivationScope exact(Activations::AsBuilt);
  const at::Tensor whole = managed.contents.formula->evaluate();
  return compat::Geometry(tensor).over(whole.to(managed.contents.rows.scalar_type()));
}

}  // namespace fsdp::detail

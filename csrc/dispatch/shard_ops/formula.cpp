#include "dispatch/shard_ops/formula.h"

#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <vector>

#include "compat/aliasing.h"
#include "dispatch/handle_ops/precision.h"
#include "engine/engine.h"

namespace fsdp::detail {

struct Formula {
  /// A sharded operand. It keeps neither rows nor the model alive.
  struct Source {
    std::size_t argument;
    compat::Geometry view;
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  ///< Of a shard's handle, or of a gradient.
    std::uint64_t identity;                             ///< A gradient's, and else 0.
    std::shared_ptr<const Formula> formula;             ///< In place of those two.

    // Undefined if it is gone, or has changed.
    [[nodiscard]] at::Tensor bytes() const {
      const auto alive = storage.lock();
      const auto size = alive ? static_cast<std::int64_t>(alive->nbytes()) : 0;
      const at::Tensor all =
          alive ? compat::tensor_over(alive, 0, at::kByte, {size}, /*keyed=*/true) : at::Tensor();
      return identity != 0 && alive && find_sharded(all)->identity() != identity ? at::Tensor()
                                                                                 : all;
    }

    [[nodiscard]] at::Tensor whole(GatherWhole gather) const {
      if (formula) {
        return view.over(formula->evaluate(gather));
      }
      return view.over(identity != 0 ? gather(bytes(), "an operator") : bytes());
    }
  };

  c10::OperatorHandle op;
  torch::jit::Stack arguments;
  std::vector<Source> sources{};
  std::int64_t epoch = 0;
  std::size_t operators = 1;
  bool reads_gradients = false;

  [[nodiscard]] bool has_sources() const {
    return std::ranges::all_of(sources, [](const Source& source) {
      return source.formula ? source.formula->has_sources() : source.bytes().defined();
    });
  }

  [[nodiscard]] at::Tensor evaluate(GatherWhole gather) const {
    torch::jit::Stack stack = arguments;
    for (const Source& source : sources) {
      stack[source.argument] = source.whole(gather);
    }
    op.callBoxed(stack);
    const at::Tensor& result = stack.front().toTensor();
    const compat::Geometry& order = sources.front().view;
    return result.strides() == order.strides
               ? result
               : at::empty_strided(order.sizes, order.strides, result.options()).copy_(result);
  }
};

bool has_formula(const Managed& managed) {
  const Formula* const formula = managed.contents.formula.get();
  return formula != nullptr && formula->epoch == managed.engine->agreement().writes().epoch() &&
         formula->has_sources();
}

bool follows_from_shards(const Managed& managed) {
  return managed.has_whole_handle() ||
         (has_formula(managed) && !managed.contents.formula->reads_gradients);
}

namespace {

bool fits_a_formula(const Operand& operand) {
  if (operand.position >= 0 || (operand.written && operand.argument > 0)) {
    return false;
  }
  if (!operand.is_sharded()) {
    return operand.tensor.numel() == 1 && operand.tensor.is_cpu();
  }
  // Through a local tensor the program could change a shard or a gradient unseen.
  const Managed& managed = *operand.managed;
  return managed.is_split() && (managed.role != Role::Shard || managed.has_whole_handle()) &&
         (managed.role == Role::Derived
              ? has_formula(managed)
              : !operand.written && managed.contents.rows.storage().use_count() == 1);
}

}  // namespace

std::shared_ptr<const Formula> formula_of(const TrappedCall& call) {
  constexpr std::size_t kMaxOperators = 32;
  if (!std::ranges::all_of(call.operands(), fits_a_formula) ||
      call.op().schema().returns().size() != 1) {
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
    const bool is_gradient = managed->role == Role::Gradient;
    formula.sources.push_back({operand.argument, compat::Geometry(operand.tensor),
                               is_gradient ? operand.tensor.storage().getWeakStorageImpl()
                                           : managed->unit->exact()[managed->index].handle_storage,
                               is_gradient ? managed->identity() : 0, inner});
    formula.reads_gradients |= is_gradient || (inner && inner->reads_gradients);
    formula.epoch = managed->engine->agreement().writes().epoch();
    formula.operators += inner ? inner->operators : 0;
  }
  return formula.operators > kMaxOperators ? nullptr
                                           : std::make_shared<Formula>(std::move(formula));
}

at::Tensor evaluate_formula(const Managed& managed, GatherWhole gather) {
  const c10::NoGradGuard no_grad;
  const ActivationScope exact(Activations::AsBuilt);
  return managed.contents.formula->evaluate(gather).to(managed.contents.rows.scalar_type());
}

}  // namespace fsdp::detail

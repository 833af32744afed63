#include "runtime/shard_ops/combine.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <fsdp/local_scope.h>

#include <algorithm>

#include "runtime/meeting.h"
#include "runtime/shard_ops/agreement.h"
#include "runtime/shard_ops/rows.h"

namespace fsdp::detail {
namespace {

c10::IValue argument_named(const TrappedCall& call, const char* name) {
  const auto index = call.op().schema().argumentIndexWithName(name);
  return index ? call.arguments()[*index] : c10::IValue();
}

at::Tensor apply_to(const TrappedCall& call, const at::Tensor& tensor) {
  torch::jit::Stack stack(call.arguments().begin(), call.arguments().end());
  stack.front() = tensor;
  const LocalScope local;
  call.op().callBoxed(stack);
  return stack.front().toTensor();
}

// The results of the ranks that have rows.
at::Tensor exchange_results(const TrappedCall& call, const Managed& managed,
                            const at::Tensor& own) {
  const Layout& layout = managed.unit->layout();
  const at::Tensor piece = own.to(managed.engine->device()).view({1});
  const at::Tensor all = at::empty({layout.ranks()}, piece.options());
  Meeting(*managed.engine, purpose_of(call, managed))
      .all_gather(*managed.unit->groups().shards, {all.view(at::kByte)}, {piece.view(at::kByte)});
  Tensors held;
  for (int rank = 0; rank < layout.ranks(); ++rank) {
    if (layout.rows(managed.index, rank).count > 0) {
      held.push_back(all.narrow(0, rank, 1));
    }
  }
  return at::cat(held).to(own.device());
}

}  // namespace

bool can_combine(const TrappedCall& call) {
  const Operand& operand = call.operands().front();
  if (call.traits().combine == Combine::Never || call.operands().size() > 1 ||
      !operand.is_split() || call.is_recorded() ||
      operand.managed->parameter().extent().bytes() == 0 ||
      handle_like(operand.tensor, *operand.managed).defined()) {
    return false;
  }
  const c10::IValue dim = argument_named(call, "dim");
  return (dim.isNone() || (dim.isList() && dim.toListRef().empty())) &&
         argument_named(call, "keepdim") != c10::IValue(true);
}

void run_combined(const TrappedCall& call) {
  const Operand& operand = call.operands().front();
  const Managed& managed = *operand.managed;
  const Parameter& parameter = managed.parameter();
  const c10::IValue order = argument_named(call, call.name() == "aten::norm" ? "p" : "ord");
  const bool counts = order.isScalar() && order.toScalar().toDouble() == 0;
  const Combine combine = counts ? Combine::Sum : call.traits().combine;

  at::Tensor own;
  if (parameter.own_rows > 0) {
    own = apply_to(call, operand.tensor);
  } else {  // The maximum of nothing throws. The copy does if a gradient is not reduced yet.
    const LocalScope local;
    own = apply_to(call, operand.tensor.clone().new_zeros({1}));
  }
  if (combine == Combine::Mean) {
    own = own.mul(static_cast<double>(parameter.own_rows) /
                  static_cast<double>(parameter.extent().rows));
  }
  const at::Tensor results = exchange_results(call, managed, own);
  call.finish_with(combine == Combine::Again ? apply_to(call, results) : results.sum());
}

}  // namespace fsdp::detail

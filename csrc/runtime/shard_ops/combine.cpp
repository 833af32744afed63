#include "runtime/shard_ops/combine.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <fsdp/local_scope.h>

#include <algorithm>

#include "runtime/meeting.h"
#include "runtime/paging.h"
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

const Managed& first_partial(const TrappedCall& call) {
  return *std::ranges::find_if(call.operands(), &Operand::is_partial)->managed;
}

// The ranks that share a copy must be the same for all, and a rank with no rows contributes a zero.
bool can_combine_norms(const TrappedCall& call) {
  const Transport* const ranks = first_partial(call).unit->groups().shards;
  return !call.is_recorded() && !call.traits().writes &&
         argument_named(call, "ord").toScalar().toDouble() > 0 &&
         std::ranges::all_of(call.operands(), [&](const Operand& operand) {
           return !operand.is_split() || operand.managed->unit->groups().shards == ranks;
         });
}

void combine_norms(const TrappedCall& call) {
  const Managed& first = first_partial(call);
  const c10::Device device = first.engine->device();
  const c10::Scalar order = argument_named(call, "ord").toScalar();
  Tensors split;
  {
    const LocalScope local;
    TrappedCall on_rows = call;
    for (std::size_t i = 0; i < call.operands().size(); ++i) {
      if (const Operand& operand = call.operands()[i];
          operand.is_split() && operand.tensor.numel() == 0) {
        on_rows.replace(i, operand.tensor.clone().new_zeros({1}));  // As in `run_combined`.
      }
    }
    run_paged(on_rows);
  }
  const c10::List<at::Tensor> norms = call.results()[0].toTensorList();
  for (const Operand& operand : call.operands()) {
    if (operand.is_split()) {
      split.push_back(norms.get(operand.position));
    }
  }
  Transport& ranks = *first.unit->groups().shards;
  const at::Tensor own = at::stack(split).to(device, at::kDouble);
  const at::Tensor all = at::empty({ranks.size(), own.size(0)}, own.options());
  Meeting(*first.engine, fmt::format("{}\nand {} in all", purpose_of(call, first), split.size()))
      .all_gather(ranks, {all.view({-1})}, {own});
  const Tensors totals = at::linalg_vector_norm(all, order, {0}).unbind();
  for (std::size_t i = 0; i < split.size(); ++i) {
    split[i].copy_(totals[i]);
  }
}

// Every rank skips the step if any finds an overflow in its rows.
void combine_overflow(const TrappedCall& call) {
  const Managed& first = first_partial(call);
  const at::Tensor found = argument_named(call, "found_inf").toTensor();
  run_paged(call);
  const at::Tensor travelling = found.to(first.engine->device()).view({1});
  Meeting(*first.engine, purpose_of(call, first)).all_reduce(travelling, c10d::ReduceOp::MAX);
  found.copy_(travelling.view(found.sizes()));
}

}  // namespace

bool can_combine(const TrappedCall& call) {
  if (call.traits().combine == Combine::Norms || call.traits().combine == Combine::Overflow) {
    return call.traits().combine == Combine::Overflow || can_combine_norms(call);
  }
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
  if (call.traits().combine == Combine::Norms || call.traits().combine == Combine::Overflow) {
    call.traits().combine == Combine::Norms ? combine_norms(call) : combine_overflow(call);
    return;
  }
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

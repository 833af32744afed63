#include "dispatch/shard_ops/combine.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>

#include <algorithm>

#include "dispatch/shard_ops/element_wise.h"
#include "dispatch/shard_ops/formula.h"
#include "dispatch/shard_ops/gradient_norm.h"
#include "dispatch/shard_ops/purpose.h"
#include "engine/meeting.h"

namespace fsdp::detail {
namespace {

// One process would round only the total.
bool is_widened(const TrappedCall& call, const at::Tensor& tensor) {
  return c10::isReducedFloatingType(tensor.scalar_type()) && call.argument("dtype").isNone();
}

// The maximum of nothing throws.
at::Tensor rows_to_reduce(const TrappedCall& call, const at::Tensor& tensor) {
  const at::Tensor rows = rows_of(tensor);
  return (rows.numel() > 0 ? rows : rows.new_zeros({1}))
      .to(is_widened(call, tensor) ? at::kFloat : rows.scalar_type());
}

at::Tensor apply_to(const TrappedCall& call, const at::Tensor& tensor) {
  torch::jit::Stack stack(call.arguments().begin(), call.arguments().end());
  stack.front() = tensor;
  call.op().callBoxed(stack);
  return stack.front().toTensor();
}

// One line for each rank.
at::Tensor exchange(Meeting& meeting, Transport& ranks, const at::Tensor& own) {
  const at::Tensor piece = own.to(meeting.memory().device()).view({-1});
  const at::Tensor all = at::empty({ranks.size(), piece.size(0)}, piece.options());
  meeting.all_gather(ranks, {all.view({-1}).view(at::kByte)}, {piece.view(at::kByte)});
  return all;
}

void combine_one(const TrappedCall& call, Meeting& meeting) {
  const Operand& operand = call.operands().front();
  const Managed& managed = *operand.managed;
  const c10::IValue order = call.argument(call.name() == "aten::norm" ? "p" : "ord");
  const bool counts = order.isScalar() && order.toScalar().toDouble() == 0;
  const Combine combine = counts ? Combine::Sum : call.traits().combine;

  at::Tensor own = apply_to(call, rows_to_reduce(call, operand.tensor));
  if (combine == Combine::Mean) {
    own = own.mul(static_cast<double>(managed.parameter().own.cells()) /
                  static_cast<double>(managed.parameter().all.cells()));
  }
  const at::Tensor all = exchange(meeting, *managed.unit->groups().holders, own);
  Tensors held;
  for (int rank = 0; rank < all.size(0); ++rank) {
    if (managed.unit->part_of(managed.index, rank).cells() > 0) {
      held.push_back(all[rank]);
    }
  }
  const at::Tensor results = at::cat(held).to(own.device());
  const at::Tensor total =
      combine == Combine::Again ? apply_to(call, results) : results.sum(results.scalar_type());
  const bool narrows = is_widened(call, operand.tensor) && total.is_floating_point() &&
                       !at::autocast::is_autocast_enabled(total.device().type());
  call.finish_with(narrows ? total.to(operand.tensor.scalar_type()) : total);
}

// The tensors may lie on different meshes. A rank contributes a zero if it has no rows of one, or
// only a second copy of them.
void combine_norms(TrappedCall& call, Meeting& meeting) {
  const Operands operands = call.operands();
  const c10::Scalar order = call.argument("ord").toScalar();
  std::vector<std::pair<int, std::optional<at::ScalarType>>> places;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    if (const at::Tensor& tensor = operands[i].tensor; operands[i].is_sharded()) {
      places.emplace_back(operands[i].position, is_widened(call, tensor)
                                                    ? std::optional(tensor.scalar_type())
                                                    : std::nullopt);
      const at::Tensor rows = rows_to_reduce(call, tensor);
      const bool counts = operands[i].managed->unit->groups().copies->rank() == 0;
      call.replace(i, counts ? rows : rows.new_zeros({1}));
    }
  }
  call.dispatch_again();  // The operands are plain now, and a dispatch mode may want to see them.
  const c10::List<at::Tensor> norms = call.results()[0].toTensorList();
  Tensors split;
  for (const auto& [position, dtype] : places) {
    split.push_back(norms.get(position));
  }
  const at::Tensor all = exchange(meeting, meeting.world(), at::stack(split).to(at::kDouble));
  const Tensors totals = at::linalg_vector_norm(all, order, {0}).unbind();
  for (std::size_t i = 0; i < split.size(); ++i) {
    const auto [position, dtype] = places[i];
    norms.set(position, totals[i].to(split[i].device(), dtype.value_or(split[i].scalar_type())));
  }
}

// Every rank skips the step if any finds an overflow in its rows.
bool try_to_combine_overflow(TrappedCall& call) {
  const std::shared_ptr<Engine> engine = first_sharded(call).engine;
  const at::Tensor found = call.argument("found_inf").toTensor();
  if (!try_on_rows(call)) {
    return false;
  }
  const at::Tensor travelling = found.to(engine->device()).view({1});
  Meeting(*engine, "checking gradients for overflow").all_reduce(travelling, c10d::ReduceOp::MAX);
  found.copy_(travelling.view(found.sizes()));
  return true;
}

// To most operators an empty list of dimensions means all, but to `any` and `all` it means none.
bool reduces_all_dims(const TrappedCall& call) {
  const c10::IValue dim = call.argument("dim");
  return dim.isNone() || (dim.isList() && dim.toListRef().empty() && call.name() != "aten::any" &&
                          call.name() != "aten::all");
}

bool can_combine(const TrappedCall& call) {
  const Managed& first = first_sharded(call);
  const bool is_any_split = std::ranges::any_of(call.operands(), &Operand::is_split);
  const auto suits = [&](const Operand& operand) {
    if (!operand.is_sharded()) {
      return !compat::is_keyed(operand.tensor);
    }
    return is_any_split && operand.managed->engine == first.engine && operand.tensor.numel() > 0 &&
           covers_storage(operand.tensor, *operand.managed);
  };
  if (call.traits().writes || !std::ranges::all_of(call.operands(), suits)) {
    return false;
  }
  if (call.traits().combine == Combine::Norms) {
    return call.argument("ord").toScalar().toDouble() > 0;
  }
  // A shard's own is part of a forward as often as not, and a meeting would end the prefetch.
  return call.operands().size() == 1 && first.role != Role::Shard && reduces_all_dims(call) &&
         call.argument("keepdim") != c10::IValue(true);
}

}  // namespace

bool try_to_combine(TrappedCall& call) {
  const Combine combine = call.traits().combine;
  if (combine == Combine::Overflow) {
    return try_to_combine_overflow(call);
  }
  if (combine == Combine::Never || !can_combine(call)) {
    return false;
  }
  const Operands operands = call.operands();  // They outlive the stack's.
  RowAccess access;
  for (const Operand& operand : operands) {
    if (operand.is_sharded()) {
      access.open(operand.tensor, *operand.managed, Touch::Read, call.name());
    }
  }
  const Managed& first = first_sharded(call);
  GradientNorm norm(call);
  if (norm.finish_if_known()) {
    return true;
  }
  Meeting meeting(*first.engine, Proposal{.purpose = purpose_of(call) + norm.plan(),
                                          .is_optional = follows_from_shards(first)});
  if (meeting.is_unanimous() && !norm.take_ahead(meeting)) {
    combine == Combine::Norms ? combine_norms(call, meeting) : combine_one(call, meeting);
  }
  return meeting.is_unanimous();
}

}  // namespace fsdp::detail

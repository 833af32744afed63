#include "runtime/shard_ops/whole.h"

#include <ATen/ops/zeros.h>
#include <fsdp/local_scope.h>

#include <algorithm>
#include <vector>

#include "runtime/meeting.h"
#include "runtime/precision.h"
#include "runtime/shard_ops/agreement.h"
#include "runtime/shard_ops/combine.h"
#include "runtime/shard_ops/rows.h"

namespace fsdp::detail {
namespace {

// What stands in for a partial operand.
struct StandIn {
  std::size_t number = 0;
  Operand operand;
  at::Tensor whole;  // Undefined until it is gathered.
  bool gathered = false;
};

StandIn plan_stand_in(const TrappedCall& call, std::size_t number) {
  const Operand& operand = call.operands()[number];
  const Managed& managed = *operand.managed;
  StandIn stand_in{.number = number, .operand = operand, .whole = operand.tensor};
  const bool learns = call.is_recorded() && operand.tensor.requires_grad();
  if (learns && !operand.is_the_shard() && (operand.is_split() || managed.role == Role::Shard)) {
    call.refuse(managed,
                "would give a gradient to a view or copy of one rank's rows. Take it from "
                "fsdp::whole_parameter instead.");
  }
  if (operand.is_split() || (managed.role == Role::Shard && (learns || call.traits().recurrent))) {
    stand_in.whole = call.traits().recurrent ? member_like(operand.tensor, managed)
                                             : handle_like(operand.tensor, managed);
  }
  stand_in.gathered = !stand_in.whole.defined();
  if (stand_in.gathered && (call.traits().may_alias() ||
                            arrangement_of(operand.tensor, managed) == Arrangement::Scrambled)) {
    call.refuse(managed,
                "would act on this rank's rows as if they were all. Take the whole from "
                "fsdp::full_tensor or fsdp::whole_parameter first, multiply by a mask to change "
                "some rows, or open an fsdp::LocalScope if the rows are what you mean.");
  }
  return stand_in;
}

// A sum of bytes, of which all but one are zero. An all-gather would need room for the largest
// piece on every rank.
at::Tensor gather_partial(const TrappedCall& call, const Operand& operand) {
  const Managed& managed = *operand.managed;
  const at::Tensor whole =
      at::zeros(managed.parameter().sizes, operand.tensor.options().requires_grad(false));
  {
    const LocalScope local;
    const at::Tensor rows = own_rows_of(whole, managed);
    rows.copy_(operand.tensor.detach().view(rows.sizes()));
  }
  const at::Tensor travelling = whole.to(managed.engine->device());
  Meeting(*managed.engine, purpose_of(call, managed))
      .all_reduce(*managed.unit->groups().shards, travelling.view({-1}).view(at::kByte),
                  c10d::ReduceOp::SUM);
  const at::Tensor result = travelling.to(whole.device());
  return arrangement_of(operand.tensor, managed) == Arrangement::Flat ? result.view({-1}) : result;
}

void take_from_rank_0(const TrappedCall& call, const Managed& managed, const at::Tensor& tensor) {
  const LocalScope local;
  const c10::NoGradGuard no_grad;
  const at::Tensor travelling =
      tensor.to(managed.engine->device(), tensor.scalar_type(), /*non_blocking=*/false,
                /*copy=*/true, at::MemoryFormat::Contiguous);
  Meeting(*managed.engine, purpose_of(call, managed)).broadcast(travelling);
  tensor.copy_(travelling);
}

void finish_on_whole(const TrappedCall& call, const std::vector<StandIn>& stand_ins, bool draws) {
  const Managed& first = *stand_ins.front().operand.managed;
  if (draws && !call.traits().writes) {
    for (const c10::IValue& result : call.results()) {
      for_each_tensor(result, [&](const at::Tensor& tensor, int /*position*/) {
        take_from_rank_0(call, first, tensor);
      });
    }
  }
  for (const auto& [number, operand, whole, gathered] : stand_ins) {
    // A write to a handle has seen to both by itself.
    if (operand.written && draws && (gathered || whole.is_same(operand.tensor))) {
      take_from_rank_0(call, first, whole);
    }
    if (operand.written && gathered) {
      const LocalScope local;
      const at::Tensor rows =
          own_rows_of(whole.view(operand.managed->parameter().sizes), *operand.managed);
      operand.tensor.copy_(rows.view(operand.tensor.sizes()));
    }
    // A `to` that changes nothing returns its argument, which `Module::to` then stores.
    if (call.name() == "aten::to" && call.results()[0].toTensor().is_same(whole)) {
      call.results()[0] = operand.tensor;
    }
  }
}

}  // namespace

void run_on_whole(TrappedCall& call) {
  if (can_combine(call)) {
    run_combined(call);
    return;
  }
  std::vector<StandIn> stand_ins;
  bool writes = false;
  for (std::size_t i = 0; i < call.operands().size(); ++i) {
    if (call.operands()[i].is_partial()) {
      stand_ins.push_back(plan_stand_in(call, i));
      writes |= call.operands()[i].written;
    }
  }
  // With another operand, as in attention or an RNN, a draw belongs to this rank's own data.
  const bool draws = call.traits().random && !call.is_recorded() &&
                     (writes || stand_ins.size() == call.operands().size());
  if (writes || draws || may_depend_on_rows(call) ||
      std::ranges::any_of(stand_ins, &StandIn::gathered)) {
    require_agreement(call);
  } else if (!call.is_recorded()) {
    refuse_plain_rows(call);
  } else if (call.traits().may_alias()) {
    refuse_view_by_own_rows(call);
  }
  for (StandIn& stand_in : stand_ins) {
    if (stand_in.gathered) {
      stand_in.whole = gather_partial(call, stand_in.operand);
      // An offloaded unit's gradients are on the host, and its handles are not.
      if (const auto handle = std::ranges::find(stand_ins, false, &StandIn::gathered);
          handle != stand_ins.end() && stand_in.operand.managed->unit->is_offloaded()) {
        stand_in.whole = stand_in.whole.to(handle->whole.device());
      }
    }
    call.replace(stand_in.number, stand_in.whole);
  }
  run_in_precision(call);
  finish_on_whole(call, stand_ins, draws);
}

}  // namespace fsdp::detail

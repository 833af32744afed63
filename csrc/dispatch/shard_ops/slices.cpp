#include "dispatch/shard_ops/slices.h"

#include "compat/autograd.h"
#include "compat/leaves.h"
#include "engine/meeting.h"
#include "support/fail.h"

namespace fsdp::detail {
namespace {

bool is_shard_of_slice(const Operand& operand) {
  return operand.has_role(Role::Shard) && operand.managed->unit->is_sliced() &&
         operand.is_the_shard();
}

at::Tensor gradient_for_handle(const at::Tensor& whole, const Managed& shard) {
  Transport& slices = *shard.unit->groups().slices;
  const at::Tensor sum =
      whole.to(shard.engine->device(), whole.scalar_type(),
               /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous);
  Meeting(*shard.engine, fmt::format("summing a gradient of {} over its slices\nunit {}",
                                     shard.describe(), shard.unit->id()))
      .all_reduce(slices, sum, c10d::ReduceOp::SUM);
  // Every rank has the term, so its mean over all of them counts, whatever the unit divides by.
  const int ranks = shard.engine->size();
  const at::Tensor own = sum.chunk(slices.size(), shard.parameter().slice_dim)[slices.rank()];
  return shard.unit->follows_dtensors() ? own.mul(shard.unit->divisor(ranks) / ranks) : own;
}

at::Tensor linked_alias(const at::Tensor& shard) {
  const at::Tensor handle = find_sharded(shard)->parameter().handle.lock();
  at::Tensor alias = compat::apply_linear(handle, [shard](const at::Tensor& gradient, int order) {
    if (order > 1) {
      fail("a second derivative has reached {}, which is a slice. Compute with the member tensor.",
           find_sharded(shard)->describe());
    }
    return order == 0 ? shard.detach() : gradient_for_handle(gradient, *find_sharded(shard));
  });
  compat::share_accumulator(handle);
  return alias;
}

}  // namespace

bool link_slices_to_handles(TrappedCall& call) {
  bool has_replaced = false;
  for (const Operand& operand : call.operands()) {
    if (is_shard_of_slice(operand) && !operand.written && operand.tensor.requires_grad() &&
        call.is_recorded()) {
      call.pass_instead(operand, linked_alias(operand.tensor));
      has_replaced = true;
    }
  }
  return has_replaced;
}

void refuse_clone_of_slice(const TrappedCall& call) {
  if (const Operand& self = call.operands().front();
      call.traits().copies && is_shard_of_slice(self) && !c10::GradMode::is_enabled()) {
    call.refuse(*self.managed,
                "may be part of Module::clone, which would give the module all slices in place of "
                "its own. Build a second model, shard it alike and call fsdp::update_ema. For a "
                "copy of the tensor, detach() it first.");
  }
}

}  // namespace fsdp::detail

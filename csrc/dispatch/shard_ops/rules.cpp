#include "dispatch/shard_ops/rules.h"

#include <fsdp/local_scope.h>

#include "dispatch/shard_ops/combine.h"
#include "dispatch/shard_ops/element_wise.h"
#include "dispatch/shard_ops/local.h"
#include "dispatch/shard_ops/purpose.h"
#include "dispatch/shard_ops/slices.h"
#include "dispatch/shard_ops/whole.h"
#include "support/interpreter.h"

namespace fsdp::detail {
namespace {

// As in `grad[grad.isnan()] = 0`, which is element-wise.
bool fills_by_own_mask(const TrappedCall& call) {
  const Operands& operands = call.operands();
  return operands.size() == 3 && operands[1].position == 0 && call.name() == "aten::index_put_" &&
         operands[1].tensor.dtype() == at::kBool &&
         lie_alike(operands[0].tensor, operands[1].tensor) && operands[2].tensor.dim() == 0 &&
         !call.argument("accumulate").toBool();
}

// As in `p.copy_(distribute_tensor(...))`. Returns whether it has replaced an operand.
bool gather_dtensors(TrappedCall& call) {
  bool has_replaced = false;
  for (const Operand& operand : call.operands()) {
    if (!operand.tensor.key_set().has(c10::DispatchKey::Python)) {
      continue;
    }
    if (at::Tensor whole = operand.tensor; interpreter().gather_dtensor(whole)) {
      if (operand.written) {
        call.refuse(first_sharded(call),
                    "would write to one of PyTorch's own DTensors. Pass the result of "
                    "redistribute(), which is such a DTensor too.");
      }
      call.pass_instead(operand, std::move(whole));
      has_replaced = true;
    }
  }
  return has_replaced;
}

void run_view(TrappedCall& call) {
  const Operand& self = call.operands().front();
  if (self.is_the_shard() && call.is_recorded() && !call.traits().writes) {
    run_on_whole(call);  // Its gradient must flow to the handle.
  } else {
    call.traits().kind == OpKind::Composite ? call.decompose() : call.redispatch();
  }
}

}  // namespace

void run_on_shards(TrappedCall& call) {
  const OpTraits& traits = call.traits();
  const Operand& self = call.operands().front();
  if (!traits.recurrent && LocalScope::is_active()) {
    run_locally(call);
    return;
  }
  if (traits.communicates) {
    call.refuse(first_sharded(call),
                "would mix the rows of different ranks. Remove the call: fully_shard starts from "
                "rank 0's weights, and backward averages the gradients.");
  }
  refuse_clone_of_slice(call);
  if (gather_dtensors(call) || link_slices_to_handles(call)) {
    call.dispatch_again();
    return;
  }
  // A random draw must be one for all ranks. A copy of the parameter itself is whole, as it is when
  // autograd records it: `Module::clone` makes a plain model of those.
  const bool may_use_rows = !traits.random && !call.is_recorded() &&
                            !(traits.copies && self.is_the_shard()) && !stores_draws(call);
  if (traits.may_alias()) {
    run_view(call);
  } else if (traits.kind == OpKind::Export) {
    call.finish_with(whole_copy(self.tensor, "numpy() or tolist()"));
  } else if (may_use_rows && traits.kind == OpKind::Like) {
    if (!try_on_rows(call)) {
      call.redispatch();
    }
  } else if (may_use_rows && fills_by_own_mask(call)) {
    call.finish_with(
        self.tensor.masked_fill_(call.operands()[1].tensor, call.operands()[2].tensor));
  } else if (!may_use_rows ||
             !(traits.kind == OpKind::ElementWise ? try_on_rows(call) : try_to_combine(call))) {
    run_on_whole(call);
  }
}

}  // namespace fsdp::detail

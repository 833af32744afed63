#include "runtime/trap.h"

#include <fsdp/local_scope.h>

#include <algorithm>
#include <mutex>

#include "compat/dispatch.h"
#include "compat/pickling.h"
#include "runtime/engine.h"
#include "runtime/paging.h"
#include "runtime/precision.h"
#include "runtime/recorder.h"
#include "runtime/shard_ops/rules.h"
#include "runtime/sync_batch_norm.h"
#include "support/fail.h"

namespace fsdp::detail {
namespace {

constexpr const char* kInsteadOfRebinding =
    "Call to() before fully_shard, load with fsdp::import_archive or fsdp::load_state_dict, and "
    "write with copy_.";

void check_rebinding(const TrappedCall& call) {
  const Operand& target = call.operands().front();
  const Operand& source = call.operands().back();
  if (call.operands().size() > 1 && source.tensor.is_set_to(target.tensor) &&
      source.tensor.dtype() == target.tensor.dtype()) {
    return;  // As after a `to` that changes nothing.
  }
  if (target.managed && !target.has_role(Role::Gradient) && !target.has_role(Role::Derived)) {
    fail_on(target.managed->engine->rank(),
            "set_data, set_, to(), torch::load or a resize would cut {} off from its unit. {}",
            target.managed->describe(), kInsteadOfRebinding);
  }
  if (const SyncedNorm* const norm = find_synced_buffer(target.tensor)) {
    fail_on(
        norm->engine->rank(),
        "set_data, set_, to() or torch::load would end the synchronization of BatchNorm '{}'. {}",
        norm->name, kInsteadOfRebinding);
  }
  if (call.name() == "aten::set_" && source.is_split() && !target.is_split() &&
      !LocalScope::is_active()) {
    call.refuse(*source.managed,
                "would pass this rank's rows off as a whole tensor. Use fsdp::full_tensor.");
  }
}

// An array over a gathered copy would show whatever the pool puts there next.
void run_export(const TrappedCall& call) {
  const Operand& self = call.operands().front();
  if (self.is_split() && !LocalScope::is_active()) {
    call.refuse(
        *self.managed,
        "would pass this rank's rows off as a whole array, in numpy() or tolist(). Take the "
        "whole from fsdp::full_tensor, or open an fsdp::LocalScope.");
  }
  if (self.has_role(Role::Handle) && !self.managed->engine->is_lent(*self.managed->unit)) {
    call.finish_with(self.tensor.clone());
  } else {
    run_paged(call);
  }
}

void check_collective(const TrappedCall& call) {
  for (const Operand& operand : call.operands()) {
    if (operand.is_split() && !LocalScope::is_active()) {
      call.refuse(*operand.managed,
                  "would mix the rows of different ranks. Remove the call: fully_shard starts from "
                  "rank 0's weights, and backward averages the gradients.");
    }
  }
}

void trap(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const OpTraits& traits = traits_of(op);
  if (is_deferring()) {
    run_deferred(TrappedCall(op, keys, *stack, traits));
    return;
  }
  if (traits.kind == OpKind::Metadata && !traits.makes_new) {
    compat::redispatch(op, keys, stack);
    return;
  }
  TrappedCall call(op, keys, *stack, traits);
  if (traits.takes_shape) {
    use_whole_shape(call);
  }
  if (traits.communicates) {
    check_collective(call);
  }
  if (traits.makes_new) {
    use_dtype_as_built(call);
    call.redispatch();
  } else if (traits.kind == OpKind::Export) {
    run_export(call);
  } else if (traits.kind == OpKind::Rebind) {
    check_rebinding(call);
    call.redispatch();
  } else if (traits.kind == OpKind::Repack) {
    call.finish_with(at::Tensor());  // The packed buffer, which no caller reads.
  } else if (const auto norm = traits.batch_norm ? synced_norm_of(call) : std::nullopt) {
    run_synchronized(call, *norm);
  } else if (std::ranges::any_of(call.operands(), &Operand::is_partial)) {
    run_on_shards(call);
  } else {
    run_in_precision(call);
  }
}

void check_pickling(const at::Tensor& tensor) {
  if (const Managed* const managed = find_by_storage(tensor)) {
    refuse_to_save_rows(*managed);
  }
}

}  // namespace

void refuse_to_save_rows(const Managed& managed) {
  if (managed.is_split() && !LocalScope::is_active()) {
    fail_on(managed.engine->rank(),
            "torch::save would write only this rank's rows of {}. On every rank, call "
            "fsdp::export_archive for a file that torch::load reads, or fsdp::save_checkpoint.",
            managed.describe());
  }
}

void install_trap() {
  static std::once_flag once;
  std::call_once(once, [] {
    compat::register_trap(&trap);
    compat::before_pickling(&check_pickling);
  });
}

}  // namespace fsdp::detail

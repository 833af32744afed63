#include "dispatch/trap.h"

#include <fsdp/local_scope.h>

#include <algorithm>
#include <mutex>

#include "compat/autograd.h"
#include "compat/dispatch.h"
#include "compat/pickling.h"
#include "dispatch/handle_ops/precision.h"
#include "dispatch/rebinding.h"
#include "dispatch/recorder.h"
#include "dispatch/saving.h"
#include "dispatch/shard_ops/rules.h"
#include "dispatch/shard_ops/whole.h"
#include "dispatch/stray_writes.h"
#include "dispatch/sync_batch_norm.h"
#include "engine/engine.h"
#include "param/saved_copies.h"

namespace fsdp::detail {
namespace {

// LibTorch prints a tensor from the raw pointer of a copy in double precision on the host. From
// some devices it makes that in two steps.
bool copies_to_print(const TrappedCall& call) {
  const Operand& self = call.operands().front();
  if (call.traits().kind != OpKind::Composite || self.managed == nullptr ||
      call.name() != "aten::to" || call.argument("dtype") != c10::IValue(at::kDouble) ||
      LocalScope::is_active()) {
    return false;
  }
  const std::string& overload = call.op().schema().overload_name();
  return overload == "device"
             ? call.argument("device").toDevice().is_cpu()
             : overload == "dtype" && self.tensor.is_cpu() && !self.managed->rows_device().is_cpu();
}

void run_on_data(TrappedCall& call) {
  const OpTraits& traits = call.traits();
  if (traits.writes && !traits.may_alias()) {
    refuse_rounded_source(call);
    note_stray_writes(call);
  }
  const Operand& self = call.operands().front();
  if (const auto norm = traits.batch_norm ? synced_norm_of(call) : std::nullopt) {
    run_synchronized(call, *norm);
  } else if (copies_to_print(call)) {
    const at::Tensor whole = whole_copy(self.tensor, "print");
    call.finish_with(compat::with_gradient_to(self.tensor, whole).to(at::kCPU, at::kDouble));
  } else if (std::ranges::any_of(call.operands(), &Operand::is_sharded)) {
    run_on_shards(call);
  } else if (traits.kind == OpKind::Export && self.has_role(Role::Handle) &&
             !self.managed->engine->pager().is_lent(*self.managed->unit)) {
    // An array over a gathered copy would show whatever the pool puts there next.
    call.finish_with(self.tensor.clone());
  } else if (traits.detaches) {
    call.redispatch();
  } else {
    run_in_precision(call);
  }
}

void trap(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const OpTraits& traits = traits_of(op);
  end_saving();
  if (is_deferring()) {
    run_deferred(TrappedCall(op, keys, *stack, traits));
    return;
  }
  if (traits.kind == OpKind::Metadata && !traits.makes_new &&
      !(traits.detaches && LocalScope::is_active())) {
    compat::redispatch(op, keys, stack);
    return;
  }
  TrappedCall call(op, keys, *stack, traits);
  if (traits.makes_new) {
    use_dtype_as_built(call);
    call.redispatch();
  } else if (traits.kind == OpKind::Rebind) {
    run_rebinding(call);
  } else if (traits.kind == OpKind::Repack && call.operands().front().managed != nullptr) {
    call.finish_with_all({false});
  } else if (traits.kind == OpKind::Allocation) {
    const Managed* const managed = find_sharded(call.operands().front().tensor);
    call.replace(0, managed != nullptr ? managed->contents.rows : call.operands().front().tensor);
    call.redispatch();
  } else {
    run_on_data(call);
  }
}

}  // namespace

void install_trap() {
  static std::once_flag once;
  std::call_once(once, [] {
    compat::register_trap(&trap);
    compat::before_pickling(&show_for_saving);
    compat::follow_profiler([] {});
  });
}

}  // namespace fsdp::detail

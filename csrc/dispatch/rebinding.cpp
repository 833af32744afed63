#include "dispatch/rebinding.h"

#include "compat/aliasing.h"
#include "dispatch/shard_ops/row_access.h"
#include "dispatch/shard_ops/whole.h"
#include "dispatch/sync_batch_norm.h"
#include "engine/engine.h"
#include "engine/relayout.h"
#include "support/fail.h"

namespace fsdp::detail {
namespace {

bool is_already(const at::Tensor& target, const at::Tensor& source) {
  return compat::share_storage(source, target) && source.dtype() == target.dtype() &&
         source.sizes() == target.sizes() && source.is_contiguous();
}

bool has_outline_of(const at::Tensor& target, const at::Tensor& source) {
  return source.sizes() == target.sizes() && source.dtype() == target.dtype();
}

// A conversion of an offloaded shard is made on the device, as all that reads one whole.
bool can_take(const Operand& target, const at::Tensor& source) {
  const bool reshapes = !has_outline_of(target.tensor, source);
  return source.layout() == at::kStrided && (!reshapes || target.is_the_shard()) &&
         (source.device().type() == target.tensor.device().type() ||
          (reshapes && source.device() == target.managed->engine->device()));
}

[[noreturn]] void refuse_to_cut_off(const Managed& managed) {
  fail_on(managed.engine->rank(),
          "{}, set_, to() or a resize would cut {} off from its unit. Give it new values, a "
          "shape or a dtype by set_data on its entry of parameters(). It can't leave its device: "
          "for a copy elsewhere, call fsdp::refresh_copy.",
          by_language("set_data", "assigning to .data"), managed.describe());
}

}  // namespace

void assign(const at::Tensor& shard, const at::Tensor& source) {
  if (is_already(shard, source)) {
    return;  // As after a `to` that changes nothing.
  }
  if (!can_take({shard, find_sharded(shard)}, source)) {
    refuse_to_cut_off(*find_sharded(shard));
  }
  const c10::NoGradGuard no_grad;
  const bool reshapes = !has_outline_of(shard, source);
  wait_for_values(source);
  const at::Tensor values =
      reshapes && find_by_storage(source) != nullptr ? whole_copy(source, "set_data") : source;
  {
    RowAccess access;
    access.open(shard, *find_sharded(shard), Touch::Overwrite, "set_data");
    detach_views(shard);
  }
  reshapes ? reshape_parameter(shard, values) : void(shard.copy_(values));
}

void run_rebinding(const TrappedCall& call) {
  const Operand& target = call.operands().front();
  const at::Tensor& source = call.operands().back().tensor;
  const Managed* const managed = target.managed;
  const bool is_handle =
      managed != nullptr && target.tensor.is_same(managed->parameter().handle.lock());
  const SyncedNorm* const norm = find_synced_buffer(target.tensor);
  const bool sets = call.name() == "aten::set_";
  const bool has_source = call.operands().size() == 2 && call.arguments().size() == 2;
  if ((!target.is_the_shard() && !is_handle && norm == nullptr) ||
      (has_source && is_already(target.tensor, source))) {
    call.redispatch();
    if (sets && compat::is_keyed(source)) {
      compat::add_key(target.tensor);
    }
  } else if (has_source && sets && can_take(target, source)) {  // As `torch::load` does.
    const c10::NoGradGuard no_grad;
    target.is_the_shard() ? assign(target.tensor, source) : void(target.tensor.copy_(source));
    call.finish_with(target.tensor);
  } else if (has_source && target.is_the_shard() && can_take(target, source)) {
    call.redispatch();  // `set_data` goes on to `assign`.
  } else if (norm == nullptr) {
    refuse_to_cut_off(*managed);
  } else {
    fail_on(norm->engine->rank(),
            "set_data or to() would end the synchronization of BatchNorm '{}'. Call to() before "
            "fully_shard, give torch::load the world's device, and write with copy_.",
            norm->name);
  }
}

}  // namespace fsdp::detail

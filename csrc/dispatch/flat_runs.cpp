#include "dispatch/flat_runs.h"

#include "compat/dispatch.h"
#include "dispatch/shard_ops/row_access.h"
#include "dispatch/stray_writes.h"
#include "engine/engine.h"
#include "engine/joining.h"

namespace fsdp::detail {

bool is_followed_by(const at::Tensor& first, const at::Tensor& second) {
  return first.dtype() == second.dtype() && first.device() == second.device() &&
         first.is_contiguous() && second.is_contiguous() &&
         static_cast<const char*>(first.const_data_ptr()) + first.nbytes() ==
             second.const_data_ptr();
}

at::Tensor run_from(const at::Tensor& first, std::int64_t count) {
  return compat::tensor_at(first.const_data_ptr(), first.device(), first.scalar_type(), count);
}

const Managed* find_updatable(const at::Tensor& tensor) {
  const Managed* const shard = find_by_storage(tensor);
  if (shard == nullptr || shard->role != Role::Shard || shard->parameter().lacks_values ||
      shard->parameter().unreduced_gradient || !tensor.is_same(shard->parameter().shard.lock())) {
    return nullptr;
  }
  return lie_alike(tensor.grad(), tensor) && !is_consumed(tensor.grad()) ? shard : nullptr;
}

void update_shards(const char* optimizer, std::span<const ShardUpdate> updates,
                   c10::function_ref<void()> work) {
  if (!updates.empty()) {
    find_sharded(updates.front().shard)->engine->context().refuse_in_capture(optimizer);
  }
  for (const auto& [shard, history] : updates) {
    const Managed& managed = *find_sharded(shard);
    note_shard_write(*managed.engine);
    note_write_in_join(managed, /*zeroes=*/false, history.digest);
  }
  {
    RowAccess access;
    for (const auto& [shard, history] : updates) {
      access.open(shard, *find_sharded(shard), Touch::Update, "a step");
    }
    const compat::PlainScope scope;
    work();
  }
  for (const auto& [shard, history] : updates) {
    finish_write(shard, *find_sharded(shard), history);
  }
}

}  // namespace fsdp::detail

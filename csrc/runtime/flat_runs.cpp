#include "runtime/flat_runs.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "compat/dispatch.h"
#include "runtime/engine.h"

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
  const Managed* const gradient = find_by_storage(tensor.grad());
  return gradient != nullptr && gradient->role == Role::Gradient && gradient->unit == shard->unit &&
                 gradient->index == shard->index
             ? shard
             : nullptr;
}

void update_shards(std::span<const Managed* const> shards, std::uint64_t numbers,
                   c10::function_ref<void()> work) {
  std::vector<Engine*> engines;
  for (const Managed* const shard : shards) {
    shard->engine->joining().note_write(*shard, /*zeroes=*/false, [&] { return numbers; });
    if (std::ranges::find(engines, shard->engine.get()) == engines.end()) {
      engines.push_back(shard->engine.get());
    }
  }
  {
    const auto end =
        c10::make_scope_exit([&] { std::ranges::for_each(engines, &Engine::end_local); });
    for (Engine* const engine : engines) {
      engine->begin_local(/*writes_shard=*/true);
    }
    const compat::PlainScope scope;
    work();
  }
  std::ranges::for_each(engines, &Engine::resume_calls);
}

}  // namespace fsdp::detail

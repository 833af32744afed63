#include "runtime/shard_ops/saving.h"

#include <c10/util/ScopeExit.h>

#include <utility>
#include <vector>

#include "runtime/deferred.h"
#include "runtime/shard_ops/rows.h"
#include "runtime/shard_ops/whole.h"

namespace fsdp::detail {
namespace {

// Of the thread that saves, which is the one that may use the model.
std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>>& showing() {
  thread_local std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages;
  return storages;
}

}  // namespace

void show_for_saving(const at::Tensor& tensor) {
  auto others = std::exchange(showing(), {});  // The operators here would end theirs.
  const auto restore = c10::make_scope_exit([&] { showing() = std::move(others); });
  if (find_by_storage(tensor) == nullptr) {
    await_if_deferred(tensor);
  } else if (compat::is_absent(tensor)) {
    storage_of(tensor).show(whole_copy(storage_as_tensor(tensor), "torch::save").cpu());
    others.push_back(tensor.storage().getWeakStorageImpl());
  }
}

void end_saving() {
  for (; !showing().empty(); showing().pop_back()) {
    if (const auto storage = showing().back().lock()) {
      dynamic_cast<compat::BorrowedStorage&>(*storage).show({});
    }
  }
}

}  // namespace fsdp::detail

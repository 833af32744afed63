#include "param/saved_copies.h"

#include <c10/util/ScopeExit.h>

#include <utility>
#include <vector>

#include "param/managed.h"

namespace fsdp::detail {
namespace {

// Of the thread that saves, which is the one that may use the model.
std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>>& showing() {
  thread_local std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages;
  return storages;
}

}  // namespace

void show_while_saving(const at::Tensor& tensor, c10::function_ref<at::Tensor()> copy) {
  auto others = std::exchange(showing(), {});  // The operators here would end theirs.
  const auto restore = c10::make_scope_exit([&] { showing() = std::move(others); });
  if (const at::Tensor bytes = copy(); bytes.defined()) {
    storage_of(tensor).show(bytes);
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

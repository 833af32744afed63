#include "runtime/deferred.h"

#include <unistd.h>

#include <mutex>
#include <utility>

#include "compat/dispatch.h"
#include "compat/storage.h"
#include "runtime/engine.h"
#include "support/fail.h"
#include "tape/tape.h"

namespace fsdp::detail {
namespace {

struct DeferredStorage final : compat::BorrowedStorage {
  DeferredStorage(std::shared_ptr<Engine> engine, std::shared_ptr<Deferred> deferred,
                  const at::Tensor& view)
      : BorrowedStorage(nullptr, static_cast<std::int64_t>(view.nbytes()), view.device()),
        engine(std::move(engine)),
        deferred(std::move(deferred)),
        memory(view.data_ptr()) {}

  std::shared_ptr<Engine> engine;
  std::shared_ptr<Deferred> deferred;
  void* memory;
  std::once_flag arrived;
  pid_t process = ::getpid();
};

}  // namespace

at::Tensor deferred_tensor(std::shared_ptr<Engine> engine, std::shared_ptr<Deferred> deferred,
                           const at::Tensor& view) {
  auto storage = c10::make_intrusive<DeferredStorage>(std::move(engine), std::move(deferred), view);
  storage->set_absence_message(host().reword(
      "libfsdp: the memory of a collective's result was read directly before it had arrived. Pass "
      "it through fsdp::collectives::wait first."));
  at::Tensor tensor = compat::tensor_over(c10::Storage(storage), 0, view.scalar_type(),
                                          view.sizes(), /*keyed=*/true);
  storage->point_at(nullptr);
  return tensor;
}

std::shared_ptr<Engine> await_if_deferred(const at::TensorBase& tensor) {
  Tape::realize(tensor);
  auto* const storage =
      compat::is_keyed(tensor) && tensor.has_storage()
          ? dynamic_cast<DeferredStorage*>(tensor.storage().unsafeGetStorageImpl())
          : nullptr;
  if (storage == nullptr) {
    return nullptr;
  }
  if (storage->process != ::getpid()) {
    if (compat::is_absent(tensor)) {
      fail_on(storage->engine->rank(),
              "a collective's result was first read in a forked child, where it can't arrive. Pass "
              "it through fsdp::collectives::wait before the fork.");
    }
    return nullptr;
  }
  storage->engine->await(*storage->deferred);
  std::call_once(storage->arrived, [&] { storage->point_at(storage->memory); });
  return storage->engine;
}

}  // namespace fsdp::detail

#include "collectives/async_result.h"

#include <unistd.h>

#include <mutex>
#include <utility>

#include "compat/dispatch.h"
#include "compat/storage.h"
#include "support/fail.h"
#include "tape/tape.h"

namespace fsdp::detail {
namespace {

struct AsyncStorage final : compat::BorrowedStorage {
  AsyncStorage(const at::Tensor& view, std::shared_ptr<Engine> engine, int rank,
               std::function<void()> await)
      : BorrowedStorage(nullptr, static_cast<std::int64_t>(view.nbytes()), view.device()),
        engine(std::move(engine)),
        rank(rank),
        await(std::move(await)),
        memory(view.data_ptr()) {}

  std::shared_ptr<Engine> engine;
  int rank;
  std::function<void()> await;
  void* memory;
  std::once_flag arrived;
  pid_t process = ::getpid();
};

}  // namespace

at::Tensor async_tensor(const at::Tensor& view, std::shared_ptr<Engine> engine, int rank,
                        std::function<void()> await) {
  auto storage = c10::make_intrusive<AsyncStorage>(view, std::move(engine), rank, std::move(await));
  storage->set_absence_message(interpreter().reword(
      "libfsdp: the memory of a collective's result was read directly before it had arrived. Pass "
      "it through fsdp::collectives::wait first."));
  at::Tensor tensor = compat::tensor_over(c10::Storage(storage), 0, view.scalar_type(),
                                          view.sizes(), /*keyed=*/true);
  storage->point_at(nullptr);
  return tensor;
}

std::shared_ptr<Engine> wait_for_values(const at::TensorBase& tensor) {
  Tape::realize(tensor);
  auto* const storage = compat::is_keyed(tensor) && tensor.has_storage()
                            ? dynamic_cast<AsyncStorage*>(tensor.storage().unsafeGetStorageImpl())
                            : nullptr;
  if (storage == nullptr) {
    return nullptr;
  }
  if (storage->process != ::getpid()) {
    if (compat::is_absent(tensor)) {
      fail_on(storage->rank,
              "a collective's result was first read in a forked child, where it can't arrive. Pass "
              "it through fsdp::collectives::wait before the fork.");
    }
    return nullptr;
  }
  storage->await();
  std::call_once(storage->arrived, [&] { storage->point_at(storage->memory); });
  return storage->engine;
}

}  // namespace fsdp::detail

#include "compat/storage.h"

#include <torch/csrc/profiler/orchestration/observer.h>

#include <atomic>
#include <mutex>
#include <unordered_set>
#include <utility>

namespace fsdp::compat {
namespace {

// LibTorch 2.11 can arm the pointer check but not clear it, and later versions clear the message
// with it. An explicit instantiation may name a private member, so this reaches the flag itself.
bool& pointer_check(c10::StorageImpl& storage);

template <bool c10::StorageImpl::* kFlag>
struct PointerCheckAccess {
  friend bool& pointer_check(c10::StorageImpl& storage) { return storage.*kFlag; }
};

template struct PointerCheckAccess<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

// The storages that may be absent.
struct Absentees {
  std::mutex mutex;
  std::unordered_set<BorrowedStorage*> all;
  std::atomic<bool> are_profiled = false;
};

Absentees& absentees() {
  static auto* const instance = new Absentees;  // A static model may outlive a static.
  return *instance;
}

const void* unchecked_pointer(c10::StorageImpl& storage) {
  return storage._mutable_data_ptr_no_checks().get();
}

}  // namespace

void follow_profiler() {
  namespace profiler = torch::profiler::impl;
  const bool on = profiler::profilerEnabled() && profiler::getProfilerConfig().report_input_shapes;
  const std::scoped_lock lock(absentees().mutex);
  if (absentees().are_profiled.exchange(on) != on) {
    for (BorrowedStorage* const storage : absentees().all) {
      if (unchecked_pointer(*storage) == nullptr) {
        storage->point_at(nullptr);
      }
    }
  }
}

BorrowedStorage::~BorrowedStorage() {
  if (comes_and_goes_) {
    const std::scoped_lock lock(absentees().mutex);
    absentees().all.erase(this);
  }
}

BorrowedStorage::BorrowedStorage(void* data, std::int64_t bytes, c10::Device device)
    : StorageImpl(use_byte_size_t(), bytes, c10::DataPtr(data, device), /*allocator=*/nullptr,
                  /*resizable=*/false),
      device_(device),
      borrowed_(data) {}

void BorrowedStorage::set_absence_message(std::string message) {
  get_extra_meta().custom_data_ptr_error_msg_ = std::move(message);
}

void BorrowedStorage::point_at(void* data) {
  const bool is_absent = data == nullptr && nbytes() > 0;
  if (is_absent && !std::exchange(comes_and_goes_, true)) {
    const std::scoped_lock lock(absentees().mutex);
    absentees().all.insert(this);
  }
  pointer_check(*this) = is_absent && !absentees().are_profiled;
  set_data_ptr_noswap(c10::DataPtr(data, device_));  // This also refreshes the cached checks.
  borrowed_ = data;
}

bool BorrowedStorage::is_displaced() {
  return unchecked_pointer(*this) != borrowed_;
}

void move_into(const at::Tensor& tensor, c10::intrusive_ptr<BorrowedStorage> storage) {
  storage->set_data_ptr_noswap(std::move(tensor.storage().mutable_data_ptr()));
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(c10::Storage(std::move(storage)));
}

void revoke(c10::StorageImpl& storage, std::string message) {
  storage.set_data_ptr_noswap(c10::DataPtr(nullptr, storage.device()));
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(std::move(message));
}

void restore(c10::StorageImpl& storage, const c10::Storage& from) {
  pointer_check(storage) = false;
  storage.set_data_ptr_noswap(std::move(from.mutable_data_ptr()));
}

bool is_absent(const at::TensorBase& tensor) {
  if (!tensor.has_storage()) {
    return false;
  }
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  return pointer_check(storage) ||
         (absentees().are_profiled && dynamic_cast<BorrowedStorage*>(&storage) != nullptr &&
          storage.nbytes() > 0 && unchecked_pointer(storage) == nullptr);
}

void rebind(const at::Tensor& tensor, const at::Tensor& data) {
  if (tensor.is_meta()) {
    tensor.unsafeGetTensorImpl()->shallow_copy_from(data.getIntrusivePtr());
  } else {
    tensor.set_data(data);
  }
}

}  // namespace fsdp::compat

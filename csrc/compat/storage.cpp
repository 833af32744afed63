#include "compat/storage.h"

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

}  // namespace

BorrowedStorage::BorrowedStorage(void* data, std::int64_t bytes, c10::Device device)
    : StorageImpl(use_byte_size_t(), bytes, c10::DataPtr(data, device), /*allocator=*/nullptr,
                  /*resizable=*/false),
      device_(device) {}

void BorrowedStorage::set_absence_message(std::string message) {
  get_extra_meta().custom_data_ptr_error_msg_ = std::move(message);
}

void BorrowedStorage::point_at(void* data) {
  pointer_check(*this) = data == nullptr && nbytes() > 0;
  set_data_ptr_noswap(c10::DataPtr(data, device_));  // This also refreshes the cached checks.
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
  return tensor.has_storage() && pointer_check(*tensor.storage().unsafeGetStorageImpl());
}

void rebind(const at::Tensor& tensor, const at::Tensor& data) {
  if (tensor.is_meta()) {
    tensor.unsafeGetTensorImpl()->shallow_copy_from(data.getIntrusivePtr());
  } else {
    tensor.set_data(data);
  }
}

}  // namespace fsdp::compat

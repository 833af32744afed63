#include "compat/storage.h"

#include <ATen/record_function.h>
#include <torch/csrc/profiler/orchestration/observer.h>

#include <algorithm>
#include <utility>
#include <vector>

namespace fsdp::compat {
namespace {

// LibTorch 2.11 can arm the pointer checks but not clear them, and later versions clear the message
// with them. An explicit instantiation may name a private member, so this reaches the flags.
bool& pointer_check(c10::StorageImpl& storage);
bool& write_check(c10::StorageImpl& storage);

template <bool c10::StorageImpl::* kAny, bool c10::StorageImpl::* kWrite>
struct PointerCheckAccess {
  friend bool& pointer_check(c10::StorageImpl& storage) { return storage.*kAny; }
  friend bool& write_check(c10::StorageImpl& storage) { return storage.*kWrite; }
};

template struct PointerCheckAccess<&c10::StorageImpl::throw_on_immutable_data_ptr_,
                                   &c10::StorageImpl::throw_on_mutable_data_ptr_>;

std::vector<c10::intrusive_ptr<BorrowedStorage>>& disarmed() {
  thread_local std::vector<c10::intrusive_ptr<BorrowedStorage>> storages;
  return storages;
}

void disarm_value(const c10::IValue& value) {
  if (value.isTensor() && is_absent(value.toTensor())) {
    c10::StorageImpl* const storage = value.toTensor().storage().unsafeGetStorageImpl();
    if (auto* const borrowed = dynamic_cast<BorrowedStorage*>(storage)) {
      pointer_check(*borrowed) = false;
      disarmed().push_back(c10::intrusive_ptr<BorrowedStorage>::reclaim_copy(borrowed));
    }
  }
}

std::unique_ptr<at::ObserverContext> disarm(const at::RecordFunction& function) {
  for (const c10::IValue& input : function.inputs()) {
    for (const c10::IValue& value : input.isList() ? input.toListRef() : c10::ArrayRef(input)) {
      disarm_value(value);
    }
  }
  return nullptr;
}

std::unique_ptr<at::ObserverContext> rearm(const at::RecordFunction& /*function*/) {
  for (const auto& storage : std::exchange(disarmed(), {})) {
    storage->arm();
  }
  return nullptr;
}

}  // namespace

// Global callbacks run first, and each kind in the order of registration.
void follow_profiler(const std::function<void()>& change) {
  namespace profiler = torch::profiler::impl;
  thread_local std::vector<at::CallbackHandle> callbacks;
  const auto remove_all = [] {
    std::ranges::for_each(std::exchange(callbacks, {}), at::removeCallback);
  };
  remove_all();
  const auto at_end = [](const at::RecordFunction& function, at::ObserverContext* /*context*/) {
    rearm(function);  // On a thread that lacks the second callback.
  };
  callbacks.push_back(
      at::addGlobalCallback(at::RecordFunctionCallback(disarm, at_end).needsInputs(true)));
  change();
  if (profiler::profilerEnabled() && profiler::getProfilerConfig().report_input_shapes) {
    callbacks.push_back(at::addThreadLocalCallback(at::RecordFunctionCallback(rearm)));
  } else {
    remove_all();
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
  borrowed_ = data;
  show({});
}

void BorrowedStorage::add_users(int count) {
  users_ += count;
  arm();
}

void BorrowedStorage::show(at::Tensor bytes) {
  shown_ = std::move(bytes);
  _mutable_data_ptr_no_checks() =
      is_showing() ? c10::DataPtr(shown_.data_ptr(), at::kCPU) : c10::DataPtr(borrowed_, device_);
  arm();
}

void BorrowedStorage::arm() {
  write_check(*this) = is_showing();
  pointer_check(*this) = !is_showing() && nbytes() > 0 && (borrowed_ == nullptr || users_ == 0);
  set_data_ptr_noswap(c10::DataPtr(std::move(_mutable_data_ptr_no_checks())));  // Caches them.
}

bool BorrowedStorage::is_displaced() {
  return !is_showing() && _mutable_data_ptr_no_checks().get() != borrowed_;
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
  tensor.is_meta() ? take_metadata(tensor, data) : tensor.set_data(data);
}

}  // namespace fsdp::compat

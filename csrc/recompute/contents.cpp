#include "recompute/contents.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <utility>

#include "compat/dispatch.h"
#include "compat/storage.h"

namespace fsdp::detail::recompute {
namespace {

// Hashing that much takes about as long as calling an operator.
constexpr std::size_t kSmallStorageBytes = 4096;

c10::intrusive_ptr_target* holder_of(const at::Tensor& tensor) {
  if (tensor.has_storage()) {
    return tensor.storage().unsafeGetStorageImpl();
  }
  return tensor.unsafeGetTensorImpl();
}

// As from `from_blob`, which makes a new storage each time and counts no writes.
bool borrows_memory(const at::Tensor& tensor) {
  return tensor.has_storage() && tensor.storage().allocator() == nullptr &&
         !compat::is_keyed(tensor) && !compat::is_absent(tensor);
}

bool replaces_all(const at::Tensor& tensor, Access access) {
  return access == Access::Overwrite && tensor.has_storage() && !tensor.is_nested() &&
         tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes();
}

Digest unique_digest() {
  static std::atomic<std::uint64_t> count = 0;
  return hash_together(++count);
}

}  // namespace

const void* owner_of(const at::Tensor& tensor) {
  return holder_of(tensor);
}

Contents::Contents(const at::Tensor& tensor, Value value, Origin origin, bool blank)
    : owner_(c10::intrusive_ptr<c10::intrusive_ptr_target>::reclaim_copy(holder_of(tensor))),
      has_storage_(tensor.has_storage()),
      is_small_(is_on_host(tensor) && !borrows_memory(tensor) &&
                tensor.storage().nbytes() <= kSmallStorageBytes),
      version_(tensor.unsafeGetTensorImpl()->version_counter()),
      origin_(origin),
      value_(std::move(value)),
      goes_by_bytes_(blank && is_on_host(tensor)) {}

Contents::Contents(const at::Tensor& tensor, Origin origin)
    : Contents(tensor, {}, origin, /*blank=*/false) {
  if (is_small_ || (borrows_memory(tensor) && is_on_host(tensor))) {
    goes_by_bytes_ = true;
  } else if (borrows_memory(tensor) && origin != Origin::Rewritten) {
    value_.digest = hash_together(std::bit_cast<std::uintptr_t>(tensor.storage().data()));
  } else {
    value_.digest = unique_digest();
  }
}

c10::Storage Contents::storage() const {
  return has_storage_ ? c10::static_intrusive_pointer_cast<c10::StorageImpl>(owner_.lock())
                      : c10::Storage();
}

Value Contents::read(const at::Tensor& tensor) {
  version_ = tensor.unsafeGetTensorImpl()->version_counter();
  const Digest view = digest_of_view(tensor);
  if (view == overwritten_view_) {
    return overwritten_value_;
  }
  const Digest bytes = goes_by_bytes_ && is_on_host(tensor) ? digest_of_bytes(tensor) : 0;
  return {hash_together(value_.digest, view, bytes), value_.cause};
}

// From here on operators account for it, whose results may differ in their last bits.
void Contents::begin_write(const at::Tensor& tensor, Access access) {
  if (std::exchange(goes_by_bytes_, false) && is_on_host(tensor) && !replaces_all(tensor, access)) {
    value_.digest =
        hash_together(value_.digest, digest_of_bytes(*tensor.storage().unsafeGetStorageImpl()));
  }
}

void Contents::end_write(const at::Tensor& tensor, Access access, const Value& operation) {
  version_ = tensor.unsafeGetTensorImpl()->version_counter();
  const Digest view = digest_of_view(tensor);
  const Digest step = hash_together(operation.digest, view);
  if (access != Access::Limit) {
    limits_.clear();
  } else if (std::ranges::find(limits_, step) == limits_.end()) {
    limits_.push_back(step);
  } else {
    return;
  }
  if (replaces_all(tensor, access)) {
    value_ = {};
  }
  if (replaces_all(tensor, access) || origin_ == Origin::Unset) {
    origin_ = Origin::Computed;
  }
  value_.take_in({step, operation.cause});
  // A part that was overwritten doesn't depend on the rest, as long as it is used as it is.
  overwritten_view_ = access == Access::Overwrite || view == overwritten_view_ ? view : 0;
  if (access == Access::Overwrite) {
    overwritten_value_ = {};
  }
  overwritten_value_.take_in({step, operation.cause});
}

Digest Contents::present_seal() const {
  const c10::Storage small = is_small_ ? storage() : c10::Storage();
  return hash_together(version_.enabled() ? version_.current_version() : 0,
                       small ? digest_of_bytes(*small.unsafeGetStorageImpl()) : 0);
}

void Contents::follow(const Contents& later) {
  if (later.value_.digest == value_.digest && later.goes_by_bytes_ == goes_by_bytes_) {
    seal();
  }
}

}  // namespace fsdp::detail::recompute

#include "recompute/digest.h"

#include <ATen/EmptyTensor.h>

#include <string_view>

#include "compat/dispatch.h"
#include "compat/storage.h"

namespace fsdp::detail::recompute {
namespace {

Digest digest_of_memory(const void* data, std::size_t bytes) {
  return hash_together(std::hash<std::string_view>()({static_cast<const char*>(data), bytes}));
}

}  // namespace

Digest digest_of_view(const at::Tensor& tensor) {
  const Digest type = hash_together(tensor.scalar_type(), tensor.is_conj(), tensor.is_neg());
  if (tensor.layout() != at::kStrided || tensor.is_nested()) {
    return type;
  }
  return hash_together(type, stable_hash(tensor.sizes()), stable_hash(tensor.strides()),
                       tensor.storage_offset());
}

bool is_on_host(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         tensor.has_storage() && (!compat::is_keyed(tensor) || tensor.storage().resizable()) &&
         !compat::is_absent(tensor) && tensor.storage().data() != nullptr;
}

Digest digest_of_bytes(const at::Tensor& tensor) {
  return digest_of_memory(
      tensor.const_data_ptr(),
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize()));
}

Digest digest_of_bytes(const c10::StorageImpl& storage) {
  return digest_of_memory(storage.data(), storage.nbytes());
}

}  // namespace fsdp::detail::recompute

#include "recompute/digest.h"

#include <ATen/EmptyTensor.h>

#include <bit>
#include <string_view>

#include "compat/dispatch.h"
#include "compat/storage.h"

namespace fsdp::detail::recompute {
namespace {

Digest digest_of_memory(const void* data, std::size_t bytes) {
  return hash_together(std::hash<std::string_view>()({static_cast<const char*>(data), bytes}));
}

Digest digest_of_number(double number) {
  return std::bit_cast<std::uint64_t>(number);
}

}  // namespace

Digest digest_of_constant(const c10::IValue& value) {
  if (value.isInt()) {
    return hash_together(1, value.toInt());
  }
  if (value.isDouble()) {
    return hash_together(2, digest_of_number(value.toDouble()));
  }
  if (value.isBool()) {
    return hash_together(3, value.toBool());
  }
  if (value.isComplexDouble()) {
    const c10::complex<double> number = value.toComplexDouble();
    return hash_together(4, digest_of_number(number.real()), digest_of_number(number.imag()));
  }
  if (value.isString()) {
    return digest_of_memory(value.toStringRef().data(), value.toStringRef().size());
  }
  return hash_together(value.isDevice() ? static_cast<int>(value.toDevice().type()) : -1);
}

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

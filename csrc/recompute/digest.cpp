#include "recompute/digest.h"

#include <ATen/EmptyTensor.h>

#include <bit>
#include <string_view>

#include "compat/dispatch.h"
#include "compat/storage.h"

namespace fsdp::detail::recompute {
namespace {

Digest digest_of_memory(const void* data, std::size_t bytes) {
  return mix(std::hash<std::string_view>()({static_cast<const char*>(data), bytes}));
}

Digest digest_of_number(double number) {
  return std::bit_cast<std::uint64_t>(number);
}

}  // namespace

Digest digest_of_constant(const c10::IValue& value) {
  if (value.isInt()) {
    return mix(1, value.toInt());
  }
  if (value.isDouble()) {
    return mix(2, digest_of_number(value.toDouble()));
  }
  if (value.isBool()) {
    return mix(3, value.toBool());
  }
  if (value.isComplexDouble()) {
    const c10::complex<double> number = value.toComplexDouble();
    return mix(4, digest_of_number(number.real()), digest_of_number(number.imag()));
  }
  if (value.isString()) {
    return digest_of_memory(value.toStringRef().data(), value.toStringRef().size());
  }
  return mix(value.isDevice() ? static_cast<int>(value.toDevice().type()) : -1);
}

Digest digest_of_view(const at::Tensor& tensor) {
  const Digest type = mix(tensor.scalar_type(), tensor.is_conj(), tensor.is_neg());
  if (tensor.layout() != at::kStrided || tensor.is_nested()) {
    return type;
  }
  return mix(type, stable_hash(tensor.sizes()), stable_hash(tensor.strides()),
             tensor.storage_offset());
}

bool is_on_host(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         tensor.has_storage() && !compat::is_keyed(tensor) && !compat::is_absent(tensor) &&
         tensor.storage().data() != nullptr;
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

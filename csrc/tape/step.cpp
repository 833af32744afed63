#include "tape/step.h"

#include <ATen/ops/empty.h>

#include <utility>

#include "compat/dispatch.h"
#include "tape/pages.h"

namespace fsdp::detail {

Strided Strided::of(const at::Tensor& tensor) {
  return {.dtype = tensor.scalar_type(),
          .sizes = tensor.sizes().vec(),
          .strides = tensor.strides().vec(),
          .offset = tensor.storage_offset(),
          .storage_bytes = tensor.storage().nbytes(),
          .device = tensor.device()};
}

at::Tensor Strided::over(c10::Storage storage) const {
  at::Tensor tensor = compat::tensor_over(std::move(storage), 0, dtype, {0});
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef(sizes), strides, offset);
  return tensor;
}

c10::Storage Strided::new_storage() const {
  if (device.is_cpu() && storage_bytes > kSmallBytes) {
    if (c10::Storage pages = map_pages(storage_bytes)) {
      return pages;
    }
  }
  const compat::PlainScope plain;
  return at::empty({static_cast<std::int64_t>(storage_bytes)},
                   at::TensorOptions(device).dtype(at::kByte))
      .storage();
}

at::Tensor Position::get(c10::ArrayRef<c10::IValue> values) const {
  return (in_list < 0 ? values[number] : values[number].toListRef()[in_list]).toTensor();
}

void Position::set(std::vector<c10::IValue>& values, const at::Tensor& tensor) const {
  if (in_list < 0) {
    values[number] = tensor;
  } else {
    values[number] = values[number].toList().copy();
    values[number].toList().set(in_list, tensor);
  }
}

}  // namespace fsdp::detail

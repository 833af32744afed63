#include "compat/dispatch.h"

#include <torch/library.h>

#include <utility>

namespace fsdp::compat {
namespace {

Fallback* trap = nullptr;  // NOLINT(*-avoid-non-const-global-variables): set once, before any use.

void call_trap(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  trap(op, keys, stack);
}

struct KeyAccess : c10::TensorImpl {
  static auto keys() { return &KeyAccess::key_set_; }
};

}  // namespace

void register_trap(Fallback* fallback) {
  trap = fallback;
  // Never unregistered: a model with static lifetime may outlive any static of ours.
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "_", kTrapKey, __FILE__, __LINE__);
  library->fallback(torch::CppFunction::makeFromBoxedFunction<&call_trap>());
}

void redispatch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard untrapped(kTrapKey);
  decompose(op, keys, stack);
}

void decompose(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kTrapKey), stack);
}

void add_key(const at::TensorBase& tensor) {
  tensor.unsafeGetTensorImpl()->*KeyAccess::keys() = tensor.key_set().add(kTrapKey);
}

void remove_key(const at::TensorBase& tensor) {
  tensor.unsafeGetTensorImpl()->*KeyAccess::keys() = tensor.key_set().remove(kTrapKey);
}

at::Tensor tensor_over(c10::Storage storage, std::int64_t byte_offset, at::ScalarType dtype,
                       at::IntArrayRef sizes, bool keyed) {
  c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, at::kStrided, storage.device()));
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), keyed ? keys.add(kTrapKey) : keys, c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  tensor.unsafeGetTensorImpl()->set_storage_offset(byte_offset / tensor.element_size());
  return tensor;
}

at::Tensor tensor_at(const void* data, c10::Device device, at::ScalarType dtype,
                     std::int64_t count) {
  return tensor_over(c10::Storage(c10::Storage::use_byte_size_t(), count * c10::elementSize(dtype),
                                  c10::DataPtr(const_cast<void*>(data), device)),
                     0, dtype, {count});
}

}  // namespace fsdp::compat

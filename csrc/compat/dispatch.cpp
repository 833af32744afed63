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

class Assignable final : public c10::TensorImpl {
 public:
  Assignable(const at::Tensor& tensor, Assign* assign)
      : TensorImpl(c10::Storage(tensor.storage()), tensor.key_set(), tensor.dtype()),
        assign_(assign) {
    set_sizes_contiguous(tensor.sizes());
  }

  void shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& source) override {
    assign_(at::Tensor(c10::intrusive_ptr<TensorImpl>::reclaim_copy(this)), at::Tensor(source));
  }

 private:
  Assign* assign_;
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

void redispatch_below_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                               torch::jit::Stack* stack) {
  constexpr c10::DispatchKeySet kSkipped =
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::DispatchKeySet(kTrapKey);
  const c10::impl::ExcludeDispatchKeyGuard skipping(kSkipped);
  decompose(op, keys - kSkipped, stack);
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

Geometry::Geometry(const at::Tensor& view)
    : sizes(view.sizes()),
      strides(view.strides()),
      byte_offset(view.storage_offset() * view.element_size()),
      dtype(view.scalar_type()),
      is_conj(view.is_conj()),
      is_neg(view.is_neg()) {}

at::Tensor Geometry::over(const at::Tensor& base, std::int64_t shift) const {
  const std::int64_t offset = (base.storage_offset() * base.element_size()) + byte_offset - shift;
  at::Tensor view = tensor_over(base.storage(), offset, dtype, {}, is_keyed(base));
  view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  view._set_conj(is_conj);
  view._set_neg(is_neg);
  return view;
}

at::Tensor with_own_set_data(const at::Tensor& tensor, Assign* assign) {
  return at::detail::make_tensor<Assignable>(tensor, assign);
}

void share_version(const at::Tensor& alias, const at::Tensor& tensor) {
  if (!alias.is_inference() && !tensor.is_inference()) {
    alias.unsafeGetTensorImpl()->set_version_counter(
        tensor.unsafeGetTensorImpl()->version_counter());
  }
}

at::Tensor tensor_at(const void* data, c10::Device device, at::ScalarType dtype,
                     std::int64_t count) {
  return tensor_over(c10::Storage(c10::Storage::use_byte_size_t(), count * c10::elementSize(dtype),
                                  c10::DataPtr(const_cast<void*>(data), device)),
                     0, dtype, {count});
}

}  // namespace fsdp::compat

#include "runtime/shard_ops/rows.h"

#include <c10/util/accumulate.h>
#include <fsdp/local_scope.h>

#include <algorithm>

#include "compat/autograd.h"
#include "compat/leaves.h"

namespace fsdp::detail {
namespace {

// The mark. With one element or none, any stride will do.
constexpr std::int64_t kFlatStride = 2;

// `is_contiguous` holds for any tensor with no elements.
bool are_dense(at::IntArrayRef sizes, at::IntArrayRef strides) {
  std::int64_t expected = 1;
  for (std::size_t dim = sizes.size(); dim-- > 0;) {
    if (sizes[dim] > 1 && strides[dim] != expected) {
      return false;
    }
    expected *= std::max<std::int64_t>(sizes[dim], 1);
  }
  return true;
}

}  // namespace

Arrangement arrangement_of(const at::Tensor& tensor, const Managed& managed) {
  const at::IntArrayRef sizes = tensor.sizes();
  const at::IntArrayRef strides = tensor.strides();
  if (managed.scrambled || sizes.empty() || tensor.storage_offset() != 0) {
    return Arrangement::Scrambled;
  }
  const at::IntArrayRef whole = managed.parameter().sizes;
  const at::IntArrayRef row = whole.slice(whole.empty() ? 0 : 1);
  const std::int64_t rows = managed.parameter().own_rows;
  if (sizes[0] == rows && sizes.slice(1) == row && are_dense(sizes, strides)) {
    return whole.empty() && strides[0] == kFlatStride ? Arrangement::Flat : Arrangement::Rows;
  }
  return sizes.size() == 1 && strides[0] == 1 && sizes[0] == rows * c10::multiply_integers(row)
             ? Arrangement::Flat
             : Arrangement::Scrambled;
}

at::Tensor marked_flat(const at::Tensor& tensor, const Managed& managed) {
  if (!managed.parameter().sizes.empty() || tensor.dim() != 1 || tensor.size(0) > 1) {
    return tensor;
  }
  const LocalScope local;
  return tensor.as_strided(tensor.sizes(), {kFlatStride});
}

bool is_cut_alike(const Managed& one, const Managed& other) {
  return one.engine == other.engine && one.parameter().cut == other.parameter().cut;
}

at::Tensor handle_like(const at::Tensor& tensor, const Managed& managed) {
  if (managed.role != Role::Shard) {
    return {};
  }
  at::Tensor handle = managed.unit->exact()[managed.index].handle.lock();
  if (tensor.is_same(managed.parameter().shard.lock())) {
    const at::Tensor member = managed.parameter().handle.lock();
    if (!managed.unit->twin || !tensor.requires_grad() || !c10::GradMode::is_enabled()) {
      return handle;
    }
    handle = compat::with_gradient_to(member, handle);
    compat::share_accumulator(member);
    return handle;
  }
  const Arrangement arrangement = arrangement_of(tensor, managed);
  if (arrangement == Arrangement::Scrambled || tensor.dtype() != handle.dtype() ||
      tensor.is_conj() || tensor.is_neg()) {
    return {};
  }
  // A write through `detach()` counts as one to the parameter, and one through `data()` doesn't.
  const at::Tensor alias = handle.variable_data();
  if (!alias.is_inference() && !tensor.is_inference()) {
    alias.unsafeGetTensorImpl()->set_version_counter(
        tensor.unsafeGetTensorImpl()->version_counter());
  }
  return arrangement == Arrangement::Flat ? alias.view({-1}) : alias;
}

at::Tensor member_like(const at::Tensor& tensor, const Managed& managed) {
  return managed.role == Role::Shard && tensor.is_same(managed.parameter().shard.lock())
             ? managed.parameter().handle.lock()
             : handle_like(tensor, managed);
}

at::Tensor own_rows_of(const at::Tensor& whole, const Managed& managed) {
  const Rows rows = managed.unit->rows(managed.index);
  return (whole.dim() == 0 ? whole.unsqueeze(0) : whole).narrow(0, rows.first, rows.count);
}

}  // namespace fsdp::detail

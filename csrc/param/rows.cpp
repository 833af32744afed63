#include "param/rows.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "compat/aliasing.h"
#include "compat/autograd.h"
#include "compat/dispatch.h"
#include "compat/leaves.h"
#include "support/fail.h"
#include "support/hash.h"

namespace fsdp::detail {

namespace {

bool is_all_of_its_storage(const at::Tensor& tensor) {
  return tensor.nbytes() == tensor.storage().nbytes() && !tensor.is_conj() && !tensor.is_neg();
}

}  // namespace

bool covers_storage(const at::Tensor& tensor, const Managed& managed) {
  const std::int64_t cells = managed.parameter().all.cells();
  const bool has_whole_rows = cells == 0 || tensor.numel() % cells == 0;
  return has_whole_rows && is_all_of_its_storage(tensor) && tensor.is_non_overlapping_and_dense();
}

bool lie_alike(const at::Tensor& one, const Managed& first, const at::Tensor& other,
               const Managed& second) {
  return covers_storage(one, first) &&
         (&one == &other ||
          (first.engine == second.engine && first.parameter().cut == second.parameter().cut &&
           one.sizes() == other.sizes() && is_all_of_its_storage(other) &&
           ((one.is_contiguous() && other.is_contiguous()) || one.strides() == other.strides())));
}

bool lie_alike(const at::Tensor& one, const at::Tensor& other) {
  const Managed* const first = find_sharded(one);
  const Managed* const second = find_sharded(other);
  return first != nullptr && second != nullptr && lie_alike(one, *first, other, *second);
}

bool is_cut_like(const at::Tensor& tensor, const Parameter& parameter) {
  const Managed* const managed = find_sharded(tensor);
  return managed != nullptr && managed->parameter().cut == parameter.cut &&
         parameter.can_cut(tensor.sizes(), tensor.scalar_type()) && tensor.is_contiguous() &&
         is_all_of_its_storage(tensor);
}

at::Tensor rows_of(const at::Tensor& tensor) {
  const Managed* const managed = find_sharded(tensor);
  return managed == nullptr ? tensor : rows_of(tensor, *managed);
}

at::Tensor rows_of(const at::Tensor& tensor, const Managed& managed) {
  const Parameter& parameter = managed.parameter();
  const at::Tensor& rows = managed.contents.rows;
  const bool is_in_order = tensor.sizes() == parameter.whole_sizes && tensor.is_contiguous();
  if (is_in_order && rows.dim() == std::ssize(parameter.own_sizes) &&
      rows.dtype() == tensor.dtype()) {
    return rows;
  }
  const std::int64_t count = static_cast<std::int64_t>(rows.nbytes()) / tensor.element_size();
  return compat::tensor_over(
      rows.storage(), rows.storage_offset() * rows.element_size(), tensor.scalar_type(),
      is_in_order ? at::IntArrayRef(parameter.own_sizes) : at::IntArrayRef(count));
}

at::Tensor storage_as_tensor(const at::Tensor& tensor) {
  const auto bytes = static_cast<std::int64_t>(tensor.storage().nbytes());
  return compat::tensor_over(tensor.storage(), 0, at::kByte, {bytes}, /*keyed=*/true);
}

at::Tensor own_rows_of(const at::Tensor& whole, const Managed& managed) {
  return managed.parameter().own.in(whole);
}

at::Tensor sharded_copy(const at::Tensor& whole, const Managed& managed, bool is_compared) {
  const at::Tensor own = own_rows_of(whole.detach(), managed);
  return derived_tensor(
      managed, at::empty(own.sizes(), own.options().device(managed.rows_device())).copy_(own),
      {is_compared ? digest_of(whole) : 0});
}

at::Tensor handle_like(const at::Tensor& tensor, const Managed& managed) {
  at::Tensor handle = managed.unit->exact()[managed.index].handle.lock();
  const bool is_the_shard = tensor.is_same(managed.parameter().shard.lock());
  if (!is_the_shard) {
    // A write through `detach()` counts as one to the parameter, and one through `data()` doesn't.
    handle = compat::Geometry(tensor).over(handle);
    compat::share_version(handle, tensor);
  }
  if (!tensor.requires_grad() || !c10::GradMode::is_enabled() ||
      (is_the_shard && !managed.unit->exact_unit)) {
    return handle;
  }
  const at::Tensor member = managed.parameter().handle.lock();
  handle = compat::with_gradient_to(is_the_shard ? member : tensor, handle);
  compat::share_accumulator(member);
  return handle;
}

at::Tensor member_like(const at::Tensor& tensor, const Managed& managed) {
  if (tensor.is_same(managed.parameter().shard.lock())) {
    return managed.parameter().handle.lock();
  }
  if (!managed.has_whole_handle()) {
    fail("a view of {} has no member tensor, since the module has only a slice of it",
         managed.describe());
  }
  return handle_like(tensor, managed);
}

void set_history(const at::Tensor& tensor, std::uint64_t digest) {
  if (const Managed* const managed = find_sharded(tensor)) {
    managed->contents.history = {digest};
    managed->contents.formula.reset();
  }
}

void extend_history(const at::Tensor& tensor, std::uint64_t digest) {
  if (const Managed* const managed = find_sharded(tensor)) {
    set_history(tensor, hash_together(managed->contents.history.with_factors(), digest));
  }
}

}  // namespace fsdp::detail

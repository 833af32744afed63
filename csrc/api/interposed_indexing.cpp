// `Tensor::index` and `index_put_` issue no operator for `Slice(0, k)` if the tensor has at most k
// rows. On a shard that would take all of them. See interposed.cpp for how these come first.

#include <ATen/TensorIndexing.h>
#include <fsdp/local_scope.h>

#include <vector>

#include "compat/interpose.h"
#include "runtime/managed.h"

namespace {

using at::indexing::TensorIndex;
using Indices = c10::ArrayRef<TensorIndex>;

// Calls LibTorch's function, once the trap has seen each of those slices.
template <typename Function>
auto with_slices_taken(at::Tensor tensor, Indices indices, const Function& function) {
  const fsdp::detail::Managed* const managed = fsdp::detail::find_by_storage(tensor);
  if (managed == nullptr || !managed->is_split() || fsdp::LocalScope::is_active()) {
    return function(tensor, indices);
  }
  std::vector<TensorIndex> rest = indices.vec();
  const std::int64_t unnamed =
      tensor.dim() - at::indexing::impl::count_specified_dimensions(indices);
  std::int64_t dim = 0;
  for (TensorIndex& index : rest) {
    if (index.is_slice() && index.slice().start() == 0 && index.slice().step() == 1 &&
        index.slice().stop() != at::indexing::INDEX_MAX) {
      tensor = tensor.slice_symint(dim, 0, index.slice().stop());
      index = at::indexing::Slice();
    }
    dim += index.is_ellipsis() ? unnamed : at::indexing::impl::count_specified_dimensions({index});
  }
  return function(tensor, rest);
}

template <typename Value>
void put_at(const at::Tensor& tensor, Indices indices, const Value& value) {
  using Put = at::Tensor& (at::Tensor::*)(Indices, const Value&);
  static const Put original = fsdp::compat::original_of(static_cast<Put>(&at::Tensor::index_put_));
  with_slices_taken(tensor, indices,
                    [&](at::Tensor& part, Indices rest) { (part.*original)(rest, value); });
}

}  // namespace

namespace at {

Tensor Tensor::index(ArrayRef<TensorIndex> indices) const {
  using Get = Tensor (Tensor::*)(Indices) const;
  static const Get original = fsdp::compat::original_of(static_cast<Get>(&Tensor::index));
  return with_slices_taken(*this, indices,
                           [](const Tensor& part, Indices rest) { return (part.*original)(rest); });
}

Tensor Tensor::index(std::initializer_list<TensorIndex> indices) const {
  return index(Indices(indices));
}

Tensor& Tensor::index_put_(ArrayRef<TensorIndex> indices, const Tensor& rhs) {
  put_at(*this, indices, rhs);
  return *this;
}

Tensor& Tensor::index_put_(ArrayRef<TensorIndex> indices, const Scalar& v) {
  put_at(*this, indices, v);
  return *this;
}

Tensor& Tensor::index_put_(std::initializer_list<TensorIndex> indices, const Tensor& rhs) {
  return index_put_(Indices(indices), rhs);
}

Tensor& Tensor::index_put_(std::initializer_list<TensorIndex> indices, const Scalar& v) {
  return index_put_(Indices(indices), v);
}

}  // namespace at

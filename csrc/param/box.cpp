#include "param/box.h"

#include <c10/util/accumulate.h>

#include <algorithm>

namespace fsdp::detail {

std::int64_t Box::cells() const {
  return c10::multiply_integers(sizes);
}

at::Tensor Box::in(const at::Tensor& whole) const {
  at::Tensor part = whole.dim() == 0 ? whole.unsqueeze(0) : whole;
  for (std::int64_t dim = 0; dim < std::ssize(sizes); ++dim) {
    part = part.narrow(dim, origin[dim], sizes[dim]);
  }
  return part;
}

std::vector<std::int64_t> Box::shape_in(at::IntArrayRef whole) const {
  std::vector<std::int64_t> shape = whole.vec();
  shape.resize(std::max(shape.size(), depth()));
  std::ranges::copy(sizes, shape.begin());
  return shape;
}

std::vector<std::int64_t> Box::with_cells_of(std::int64_t elements) const {
  std::vector<std::int64_t> shape = sizes;
  shape.push_back(elements);
  return shape;
}

}  // namespace fsdp::detail

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace fsdp::detail {

/// Some elements of a tensor: a range along each of its first dimensions, and all of the others.
/// Mostly that is one range, of rows. A zero-dim tensor counts as one row.
struct Box {
  std::vector<std::int64_t> origin{0};
  std::vector<std::int64_t> sizes{0};

  [[nodiscard]] std::size_t depth() const { return sizes.size(); }
  /// How many *cells* it has. A cell is all elements that share their index in those dimensions.
  [[nodiscard]] std::int64_t cells() const;

  /// A view of its elements in a tensor.
  [[nodiscard]] at::Tensor in(const at::Tensor& whole) const;
  /// The shape of that view.
  [[nodiscard]] std::vector<std::int64_t> shape_in(at::IntArrayRef whole) const;
  /// The shape of a tensor with just these cells, each flat and of that many elements.
  [[nodiscard]] std::vector<std::int64_t> with_cells_of(std::int64_t elements) const;

  bool operator==(const Box&) const = default;
};

}  // namespace fsdp::detail

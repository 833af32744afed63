#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "state/files/json.h"

namespace fsdp::detail {

using Sizes = std::vector<std::int64_t>;

/// Along dim 0. A zero-dim tensor counts as one row.
struct RowRange {
  std::int64_t first = 0;
  std::int64_t count = 0;

  [[nodiscard]] std::int64_t end() const { return first + count; }
  [[nodiscard]] RowRange intersect(const RowRange& other) const;
  bool operator==(const RowRange&) const = default;
};

inline at::Tensor as_rows(const at::Tensor& tensor) {
  return tensor.dim() == 0 ? tensor.unsqueeze(0) : tensor;
}

struct TensorType {
  at::ScalarType dtype = at::kFloat;
  Sizes sizes;

  static TensorType of(const at::Tensor& tensor) {
    return {.dtype = tensor.scalar_type(), .sizes = tensor.sizes().vec()};
  }

  [[nodiscard]] RowRange rows() const {
    return {.first = 0, .count = sizes.empty() ? 1 : sizes[0]};
  }
  [[nodiscard]] Sizes sizes_of_rows(std::int64_t count) const;
  [[nodiscard]] std::int64_t row_bytes() const;
  [[nodiscard]] std::int64_t bytes() const { return rows().count * row_bytes(); }

  [[nodiscard]] TensorType with_floats_as(std::optional<at::ScalarType> floats) const {
    return {.dtype = c10::isFloatingType(dtype) ? floats.value_or(dtype) : dtype, .sizes = sizes};
  }

  /// Such as "Float[4, 3]".
  [[nodiscard]] std::string text() const;
  bool operator==(const TensorType&) const = default;
};

/// Throws Malformed unless every product of the sizes is far from overflow.
void check_magnitude(const TensorType& type);

// In the keys "dtype" and "shape", as safetensors has them.
TensorType type_in(const Json& json);
Json json_of(const TensorType& type);

std::optional<at::ScalarType> dtype_named(const std::string& safetensors_name);

/// Throws unless safetensors has the dtype.
void require_storable(const std::string& name, at::ScalarType dtype);

}  // namespace fsdp::detail

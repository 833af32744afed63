#pragma once

#include <ATen/core/Tensor.h>
#include <fsdp/policies.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "layout/layout.h"
#include "param/box.h"

namespace fsdp::detail {

/// What the layout depends on, of one parameter.
struct Outline {
  std::vector<std::int64_t> sizes;
  at::ScalarType dtype = at::kFloat;
  /// If the parameter is stored as the bytes of a `frozen_codec`, what those stand for.
  std::shared_ptr<const Outline> decoded{};
  /// If its unit's mesh has slices, `sizes` are those of one, and they join along this dimension.
  std::int64_t slice_dim = 0;
  std::int64_t shard_dim = 0;
  /// Into how many blocks each of its first dimensions is cut. Empty if it is cut into rows.
  std::vector<std::int64_t> blocks{};

  /// As the model sees it.
  [[nodiscard]] const Outline& as_built() const { return decoded ? *decoded : *this; }
  /// As a unit with this policy stores it.
  [[nodiscard]] Outline stored_under(const MixedPrecisionPolicy& policy, bool is_frozen) const;

  /// To the layout, a block is a row.
  [[nodiscard]] Extent extent() const;
  [[nodiscard]] std::int64_t whole_bytes() const;
  /// The shape of that many of its rows.
  [[nodiscard]] std::vector<std::int64_t> with_rows(std::int64_t count) const;
};

/// A line for a meeting's purpose, such as "parameter 'fc.weight' of Float[4, 3]".
std::string describe_tensor(const char* kind, const std::string& name, at::ScalarType dtype,
                            at::IntArrayRef sizes);

}  // namespace fsdp::detail

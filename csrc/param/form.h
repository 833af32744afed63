#pragma once

// A unit's elements exist in three *forms*, which differ only in their dtypes: as they are stored,
// gathered and reduced. In all three, each rank has the same rows.

#include <ATen/core/Tensor.h>
#include <fsdp/policies.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "comm/transport/transport.h"
#include "layout/layout.h"
#include "memory/memory.h"
#include "param/outline.h"
#include "param/packed_form.h"

namespace fsdp::detail {

/// A policy casts only real floating-point dtypes.
at::ScalarType cast_dtype(at::ScalarType stored, std::optional<at::ScalarType> cast);

class Form {
 public:
  Form(std::span<const Outline> outlines, Layout layout, std::optional<at::ScalarType> cast,
       int rank);

  [[nodiscard]] const Layout& layout() const { return layout_; }
  /// Whether any dtype differs from the stored one.
  [[nodiscard]] bool is_cast() const { return is_cast_; }
  [[nodiscard]] at::ScalarType dtype(std::size_t index) const;
  [[nodiscard]] at::IntArrayRef sizes(std::size_t index) const { return outlines_[index].sizes; }

  /// This rank's rows of a parameter, and the shape of its shard.
  [[nodiscard]] Rows rows(std::size_t index) const { return layout_.rows(index, rank_); }
  [[nodiscard]] std::vector<std::int64_t> shard_sizes(std::size_t index) const;
  /// The same rows, in a tensor with the shape of the parameter's handle.
  [[nodiscard]] Box box(std::size_t index) const;

  // Views of a buffer in the full layout: a parameter, this rank's rows of it, every segment, and
  // this rank's piece of every segment.
  [[nodiscard]] at::Tensor whole_in(const Buffer& full, std::size_t index) const;
  [[nodiscard]] at::Tensor own_rows_in(const Buffer& full, std::size_t index) const;
  [[nodiscard]] Tensors segments_in(const Buffer& full) const;
  [[nodiscard]] Tensors own_pieces_in(const Buffer& full) const;

  /// The same in a buffer that is laid out as a flat shard.
  [[nodiscard]] at::Tensor shard_in(const Buffer& flat_shard, std::size_t index) const;
  [[nodiscard]] Tensors pieces_in(const Buffer& flat_shard) const;

 private:
  [[nodiscard]] at::Tensor view(const Buffer& buffer, const Segment& segment, std::int64_t offset,
                                std::int64_t pieces) const;

  std::vector<Outline> outlines_;
  Layout layout_;
  std::optional<at::ScalarType> cast_;
  bool is_cast_ = false;
  int rank_;  // Among the ranks that hold one copy.
};

struct Forms {
  Form stored;
  Form gathered;
  Form reduced;
  /// Set if a gather sends encoded rows. Only the whole parameters of `gathered` then have a use.
  std::optional<PackedForm> sent{};
};

Forms make_forms(std::span<const Outline> outlines, const MixedPrecisionPolicy& policy, int ranks,
                 int rank, Cuts cuts);

/// Copies each tensor to its counterpart, in that one's dtype, and never makes the host wait.
void copy_pieces(const Tensors& to, const Tensors& from);

}  // namespace fsdp::detail

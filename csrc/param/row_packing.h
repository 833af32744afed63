#pragma once

// A unit's flat buffer has room for all its parameters in one dtype. What is encoded, or leaves
// some out, travels *packed* instead: each rank's rows lie end to end in one piece of bytes, and
// all pieces are as long as the longest.

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <vector>

#include "layout/layout.h"

namespace fsdp::detail {

class RowPacking {
 public:
  /// The rows are the layout's. A parameter whose `row_bytes` are 0 is left out.
  RowPacking(const Layout& layout, const std::vector<std::int64_t>& row_bytes);

  [[nodiscard]] std::int64_t piece_bytes() const { return piece_bytes_; }

  /// Takes bytes of the shape [k, piece_bytes] that are all laid out as that rank's piece. Returns
  /// a parameter's rows in them, with the shape [k, rows, row_bytes].
  [[nodiscard]] at::Tensor rows_in(const at::Tensor& pieces, std::size_t index, int rank) const;

  /// Takes the pieces of all ranks. Visits a parameter's rows in as few such views as it can.
  void for_each_run(const at::Tensor& pieces, std::size_t index,
                    c10::function_ref<void(std::int64_t first_row, const at::Tensor&)> visit) const;

 private:
  // Consecutive ranks that each have as many rows at the same offset.
  struct Run {
    int first_rank = 0;
    int ranks = 0;
    Rows rows;  // Of the first, with their offset in its piece.
  };

  [[nodiscard]] at::Tensor view_of(const at::Tensor& pieces, std::size_t index, Rows rows) const;

  std::vector<std::int64_t> row_bytes_;
  std::vector<std::vector<Run>> runs_;
  std::int64_t piece_bytes_ = 0;
};

}  // namespace fsdp::detail

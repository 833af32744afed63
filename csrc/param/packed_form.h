#pragma once

// How a unit's weights or gradients are put into packed pieces, and taken out again.

#include <fsdp/codec.h>

#include <vector>

#include "param/row_packing.h"

namespace fsdp::detail {

class PackedForm {
 public:
  /// How one parameter travels.
  struct Entry {
    std::int64_t width = 0;  ///< The elements of a row, or 0 if it is left out.
    at::ScalarType dtype = at::kByte;
    CodecPtr codec{};  ///< Without one, its elements travel as `dtype`.
  };

  PackedForm(const Layout& layout, std::vector<Entry> entries, int rank);

  [[nodiscard]] bool carries(std::size_t index) const { return entries_[index].width > 0; }
  [[nodiscard]] std::int64_t piece_bytes() const { return packing_.piece_bytes(); }
  [[nodiscard]] std::int64_t bytes() const { return piece_bytes() * ranks_; }

  // Each takes a flat tensor of `bytes()` bytes.

  /// Writes this rank's rows to its piece. Rows of bytes are taken to be encoded already.
  void pack_own(const at::Tensor& packed, std::size_t index, const at::Tensor& rows) const;
  /// Writes each rank's rows to its piece, or reads them from there.
  void pack_whole(const at::Tensor& packed, std::size_t index, const at::Tensor& whole) const;
  void unpack_whole(const at::Tensor& packed, std::size_t index, const at::Tensor& whole) const;

  /// Takes any number of pieces that are all this rank's, and writes their sum to its rows.
  void unpack_sum(const at::Tensor& pieces, std::size_t index, const at::Tensor& rows) const;

 private:
  // `bytes` is a view from the packing, and `rows` are as many, end to end.
  void write(std::size_t index, const at::Tensor& rows, const at::Tensor& bytes) const;
  void read(std::size_t index, const at::Tensor& bytes, const at::Tensor& rows) const;

  std::vector<Entry> entries_;
  RowPacking packing_;
  int ranks_;
  int rank_;
};

}  // namespace fsdp::detail

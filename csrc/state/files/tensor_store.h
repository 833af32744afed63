#pragma once

#include <map>
#include <string>
#include <vector>

#include "state/files/catalog.h"

namespace fsdp::detail {

/// Reads rows of a catalog's tensors. It opens only the files that hold them.
class TensorStore {
 public:
  /// The catalog must outlive the store.
  explicit TensorStore(const Catalog& catalog) : catalog_(&catalog) {}

  [[nodiscard]] const Catalog& catalog() const { return *catalog_; }

  /// Throws unless the rows are there, and match their checksums if they have any.
  void check(const std::string& name, RowRange rows);

  /// Throws unless each `stride`th file from `first` is there, with the header that it should have.
  void check_files(std::size_t first, std::size_t stride);

  /// Fills a tensor on any device and of any dtype. Only `check` looks at checksums.
  void read(const std::string& name, std::int64_t first_row, const at::Tensor& rows);

  /// Checks the tensor and returns it, on the CPU.
  at::Tensor fetch(const std::string& name);

 private:
  struct Known {
    Header header;
    File::Identity identity;
  };

  const File& open(std::size_t file);

  // Calls `visit(file, stored, piece, rows)` for each piece that has some of the rows.
  template <typename Visit>
  void for_each_part(const std::string& name, RowRange rows, const Visit& visit);

  const Catalog* catalog_;
  std::map<std::size_t, Known> known_;
  std::map<std::size_t, File> open_;
  std::string block_;
};

/// Fills a tensor that has elements and at least one dimension, on any device and of any dtype.
void read_rows(const File& file, const StoredTensor& stored, std::int64_t first_row,
               const at::Tensor& rows);

/// Ranges of about 8 MiB that make up the rows. None if they hold no bytes.
std::vector<RowRange> chunks_of(RowRange rows, std::int64_t row_bytes);

}  // namespace fsdp::detail

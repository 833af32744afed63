#pragma once

// Which pieces make up each tensor of a folder, and which files hold them.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "state/files/folder_weights.h"
#include "state/files/safetensors.h"

namespace fsdp::detail {

/// A box of a tensor. It may be a *run* of equal parts that lie end to end along one dimension, in
/// evenly spaced files. So a tensor has a few of these, however many ranks have written it.
struct Piece {
  std::size_t file = 0;  ///< Of the first part.
  Sizes origin;
  Sizes sizes;

  std::int64_t parts = 1;
  std::int64_t file_step = 0;
  std::size_t dim = 0;

  [[nodiscard]] Piece part(std::int64_t number) const;

  /// Whole rows of a tensor.
  static Piece of_rows(std::size_t file, const TensorType& whole, RowRange rows);

  [[nodiscard]] RowRange rows() const {
    return sizes.empty() ? RowRange{0, 1} : RowRange{origin[0], sizes[0]};
  }
};

struct Catalog {
  struct Tensor {
    TensorType type;
    std::vector<Piece> pieces;

    /// The single parts that have some of the rows, and any bytes.
    [[nodiscard]] std::vector<Piece> parts_with(RowRange rows) const;
  };

  struct Listing {
    std::string name;
    std::optional<Seal> seal{};  ///< Only a checkpoint's files have one.

    // The others have these, to notice a file that is replaced, or differs between ranks.
    std::optional<File::Identity> identity{};
    std::string sample_checksum{};
  };

  fs::path folder;
  std::vector<Listing> files;
  std::map<std::string, Tensor> tensors;

  [[nodiscard]] fs::path path_of(std::size_t file) const { return folder / files[file].name; }
};

/// Joins single parts into runs, where it can.
std::vector<Piece> as_runs(std::vector<Piece> parts);

/// Sorts the pieces by row. Throws Malformed unless they hold each element exactly once.
void check_tiling(const Catalog& catalog, Catalog::Tensor& tensor);

/// The first of the sealed files that is absent from the folder, or has another size.
std::optional<fs::path> first_incomplete(const fs::path& folder,
                                         const std::vector<Catalog::Listing>& files);

/// Among the metadata of an index that we wrote. It tells our files from others of their names.
inline constexpr std::string_view kHeaderChecksumsKey = "libfsdp_header_checksums";

/// Both are by the name of the file.
struct Index {
  std::map<std::string, std::vector<std::string>> tensors;
  std::map<std::string, std::string> header_checksums;
};

Index read_index(const fs::path& path);

/// For files without a manifest: one file, an index, or what `weights_in` finds in a folder.
Catalog read_foreign_catalog(const fs::path& path);

}  // namespace fsdp::detail

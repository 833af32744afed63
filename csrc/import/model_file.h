#pragma once

#include <functional>
#include <memory>

#include "state/files/zip_file.h"

namespace fsdp::detail::importing {

/// An open archive. It stays open while any parameter is still in it.
class ModelFile : public std::enable_shared_from_this<ModelFile> {
 public:
  explicit ModelFile(File file);

  [[nodiscard]] const File& file() const { return file_; }
  ZipFile& zip() { return zip_; }

  /// Fills a tensor with rows of a stored one. Throws if the file has been written to since.
  void read(const StoredTensor& stored, std::int64_t first_row, const at::Tensor& rows) const;

  /// Makes a CPU tensor the stored one, with no memory yet. It is read when it is first used, or by
  /// rows in `fully_shard`.
  void read_later(const StoredTensor& stored, const at::Tensor& tensor);

 private:
  File file_;
  File::Identity identity_;
  ZipFile zip_;
  std::uint64_t fingerprint_;
};

/// Opens a file and runs the function on it. What either throws becomes a CheckpointError that
/// names the file.
void reading(const fs::path& path, const std::function<void(ModelFile&)>& function);

}  // namespace fsdp::detail::importing

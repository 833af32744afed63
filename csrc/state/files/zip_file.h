#pragma once

// The zip archive that `torch.save`, `torch.jit.save` and `torch.export.save` all write.

#include <caffe2/serialize/inline_container.h>

#include <memory>
#include <string>
#include <string_view>

#include "state/files/safetensors.h"

namespace fsdp::detail {

inline constexpr std::string_view kZipOpening = "PK\x03\x04";

struct ByteRange {
  std::int64_t offset = 0;
  std::int64_t bytes = 0;
};

/// Lets LibTorch read a file that we have opened. The file must outlive it.
class FileAdapter : public caffe2::serialize::ReadAdapterInterface {
 public:
  explicit FileAdapter(const File& file) : file_(&file) {}

  [[nodiscard]] std::size_t size() const override;
  std::size_t read(std::uint64_t offset, void* data, std::size_t bytes,
                   const char* what) const override;

 private:
  const File* file_;
};

/// It throws Malformed, or `c10::Error` if the archive's directory is damaged.
class ZipFile {
 public:
  explicit ZipFile(const File& file);

  [[nodiscard]] bool has(const std::string& record) { return reader_.hasRecord(record); }
  [[nodiscard]] std::vector<std::string> records() { return reader_.getAllRecords(); }

  /// Where a record lies in the file. It must not be compressed.
  ByteRange extent_of(const std::string& record);
  std::string read(const std::string& record, std::int64_t max_bytes);

  /// Of the archive's directory, which has a checksum of each record.
  std::uint64_t fingerprint();

 private:
  const File* file_;
  caffe2::serialize::PyTorchStreamReader reader_;
};

/// Takes a tensor whose offset counts from its storage, and returns it with its place in the file.
StoredTensor placed_in(ByteRange storage, StoredTensor stored, const std::string& name,
                       std::int64_t file_bytes);

}  // namespace fsdp::detail

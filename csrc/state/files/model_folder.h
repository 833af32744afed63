#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "state/files/safetensors.h"
#include "state/files/staging.h"

namespace fsdp::detail {

/// Replaces the weights in a Hugging Face model folder, atomically: `model.safetensors`, the index,
/// and the numbered files that the index names.
class ModelFolderWriter {
 public:
  /// The entries are split among files in their order. One that exceeds the size has its own.
  ModelFolderWriter(const fs::path& folder, const std::vector<SafetensorsWriter::Entry>& entries,
                    std::int64_t max_file_bytes);

  /// See `SafetensorsWriter::append`.
  void append(std::size_t entry, const at::Tensor& rows);
  void commit();

 private:
  // It is open only from its first rows to its last, since there may be more than we may open.
  struct Part {
    std::string name;
    std::vector<SafetensorsWriter::Entry> entries;
    std::int64_t bytes_left = 0;
    std::unique_ptr<SafetensorsWriter> writer;
    std::optional<Seal> seal;  // Once it is finished.
  };

  SafetensorsWriter& writer_of(Part& part);
  void finish(Part& part);
  [[nodiscard]] std::vector<std::string> numbered_files() const;

  fs::path folder_;
  std::unique_ptr<Staging> staging_;
  std::vector<Part> parts_;
  std::vector<std::pair<std::size_t, std::size_t>>
      places_;  // Of each entry: part, and index in it.
  std::int64_t total_bytes_ = 0;
};

}  // namespace fsdp::detail

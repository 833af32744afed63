#pragma once

// One safetensors file: 8 bytes that give the header's length, the header in JSON, and the data.
// A *piece* is a box cut from a larger tensor, in which it starts at its *origin*.

#include <map>
#include <string>
#include <vector>

#include "state/files/tensor_type.h"

namespace fsdp::detail {

/// The format's own library has the same limit.
inline constexpr std::int64_t kMaxHeaderBytes = 100'000'000;

/// What a manifest remembers of a file. Its header holds the checksums of the rest.
struct Seal {
  std::int64_t bytes = 0;
  std::string header_checksum;
};

struct StoredTensor {
  TensorType type;
  std::int64_t offset = 0;  ///< From the start of the file.
  Sizes origin{};
  std::string checksums{};  ///< Of its blocks, end to end. Only a checkpoint's files have them.
  Sizes strides{};          ///< Empty if it is contiguous, as in every safetensors file.
};

struct Header {
  std::map<std::string, StoredTensor> tensors;
  Seal seal;
};

/// The tensors must fill the file, without gap or overlap.
Header read_header(const File& file);

/// As its seal has it. The rest of the file may be damaged.
std::string header_checksum_of(const File& file);

class SafetensorsWriter {
 public:
  struct Entry {
    std::string name;
    TensorType type;
    Sizes origin{};  ///< Of a piece. Empty for zeros.
  };

  enum class Kind : std::uint8_t {
    Plain,
    Pieces,  ///< With origins, as torch.distributed.checkpoint reads them, and checksums.
  };

  SafetensorsWriter(const fs::path& path, std::vector<Entry> entries, Kind kind)
      : SafetensorsWriter(File::create(path), std::move(entries), kind) {}
  /// It replaces whatever the file holds.
  SafetensorsWriter(File file, std::vector<Entry> entries, Kind kind);

  /// The entry's next rows, on any device and in any dtype. A piece must come all at once.
  void append(std::size_t entry, const at::Tensor& rows);

  /// Writes the header, and syncs.
  Seal finish();

 private:
  struct Progress {
    std::int64_t offset = 0;  // From the end of the header.
    std::int64_t written = 0;
    std::string checksums;
  };

  [[nodiscard]] std::string header() const;
  void write(Progress& progress, std::string_view bytes);

  std::vector<Entry> entries_;
  std::vector<Progress> progress_;
  Kind kind_;
  File file_;
  std::int64_t header_bytes_ = 0;
  std::int64_t unsynced_bytes_ = 0;
};

}  // namespace fsdp::detail

#pragma once

#include <torch/types.h>

#include <cstdint>
#include <filesystem>
#include <optional>

namespace llama {

/// A file of little-endian 32-bit tokens, cut into windows that overlap by one.
class TokenFile {
 public:
  /// Without a seed, every epoch takes the windows in the file's order.
  TokenFile(const std::filesystem::path& path, std::int64_t vocabulary, std::int64_t context,
            std::optional<std::uint64_t> seed);

  [[nodiscard]] std::int64_t windows() const { return windows_.size(0); }

  /// Rows of `context` + 1 tokens. `first` counts on through the epochs, so it is all that a
  /// resumed run needs.
  torch::Tensor take(std::int64_t first, std::int64_t count);

 private:
  torch::Tensor windows_;
  std::optional<std::uint64_t> seed_;
  std::int64_t epoch_ = -1;
  torch::Tensor order_;
};

}  // namespace llama

#pragma once

// Each takes a checkpoint, a Hugging Face model folder or a safetensors file. A failure throws.

#include <filesystem>
#include <optional>
#include <string>

namespace fsdp::ckpt {

void inspect(const std::filesystem::path& path, bool list_tensors);
void verify(const std::filesystem::path& path);

struct MergeOptions {
  std::filesystem::path output;
  std::optional<std::string> model;
  bool all = false;
  std::string dtype;  ///< As safetensors names it, or empty.
  bool force = false;
};

void merge(const std::filesystem::path& path, const MergeOptions& options);

}  // namespace fsdp::ckpt

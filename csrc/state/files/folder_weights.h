#pragma once

// Which files of a Hugging Face folder hold its model, as `transformers` sees it.

#include <optional>
#include <string>
#include <vector>

#include "state/files/file.h"

namespace fsdp::detail {

/// Throws Malformed if the name would lead out of the folder. Links are followed, since Hugging
/// Face's cache is made of them.
void check_file_name(const std::string& name);

// Hugging Face's names.
inline constexpr std::string_view kSafetensors = ".safetensors";
inline constexpr std::string_view kSingleFile = "model.safetensors";
inline constexpr std::string_view kIndexFile = "model.safetensors.index.json";
std::string numbered_file(std::size_t number, std::size_t count);
bool is_numbered_file(const std::string& name);
inline constexpr std::string_view kConfigFile = "config.json";
inline constexpr std::string_view kAdapterConfigFile = "adapter_config.json";

/// What a folder's config says of its weights. Both are unset if there is no config.
struct WeightsConfig {
  std::optional<std::string> file;  ///< It takes the place of the usual names.
  bool is_quantized = false;
};

WeightsConfig read_weights_config(const fs::path& folder);

/// The first of these that the folder has: the file that its config names, `model.safetensors`, its
/// index, `pytorch_model.bin`, its index, other indexes, and all safetensors files together. Throws
/// if there is none, or if an adapter lies beside it.
std::vector<std::string> weights_in(const fs::path& folder);

}  // namespace fsdp::detail

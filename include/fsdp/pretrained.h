#pragma once

// The weights in a Hugging Face model folder: one file of tensors, or an index and several. Every
// rank must make these calls, and they throw on every rank or on none.

#include <fsdp/state_dict.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

namespace fsdp {

/// From a name in the model to the name in the files. An empty result leaves the tensor out.
using Rename = std::function<std::string(const std::string&)>;

struct LoadPretrainedOptions {
  bool strict = true;
  Rename rename = {};
};

struct SavePretrainedOptions {
  /// For floating-point tensors. By default each keeps its own.
  std::optional<at::ScalarType> dtype = std::nullopt;
  /// A larger model is split into several files, with an index.
  std::int64_t max_file_bytes = 5'000'000'000;
  Rename rename = {};
};

/// `path` is the folder, its index or a single file. Each rank reads only its own rows, and
/// converts them to the model's dtype. A tied weight may be stored under any one of its names. The
/// report has the files' names. The module may be a plain one.
LoadReport load_pretrained(const std::filesystem::path& path, ModuleRef module,
                           const LoadPretrainedOptions& options = {});

/// Gathers a unit at a time, which rank 0 writes. A tied weight is stored once, under its first
/// name. It atomically replaces `model.safetensors`, or the index and the numbered files that it
/// names, and leaves the folder's other files.
void save_pretrained(const std::filesystem::path& folder, ModuleRef module,
                     const SavePretrainedOptions& options = {});

}  // namespace fsdp

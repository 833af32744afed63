#pragma once

// Reads and writes the weights in a Hugging Face model folder, which has either one file of
// tensors, or several files and an index. Every rank must make these calls, and they throw on every
// rank or on none.

#include <fsdp/state_dict.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

namespace fsdp {

/// Maps a tensor's name in the model to its name in the files. An empty result skips the tensor.
using Rename = std::function<std::string(const std::string&)>;

/// Options for `load_pretrained`.
struct LoadPretrainedOptions {
  /// Whether a missing or unexpected tensor is an error. A wrong shape is always an error.
  bool strict = true;

  /// Gives the name to read each tensor from. Without it the names must match, apart from one
  /// prefix that the files have or lack, such as `model.`.
  Rename rename = {};
};

/// Options for `save_pretrained`.
struct SavePretrainedOptions {
  /// The dtype to store floating-point tensors in. By default each keeps its own.
  std::optional<at::ScalarType> dtype = std::nullopt;

  /// A model with more bytes than this is split into several files, with an index.
  std::int64_t max_file_bytes = 5'000'000'000;

  /// Gives the name to store each tensor under. The default is its name in the model.
  Rename rename = {};
};

/// Loads weights into a sharded or plain module. `path` is a model folder, its index or a single
/// file. Each rank reads only its own rows, and converts them to the model's dtype. A tied weight
/// may be stored under any of its names. The report lists tensors by their names in the files.
LoadReport load_pretrained(const std::filesystem::path& path, ModuleRef module,
                           const LoadPretrainedOptions& options = {});

/// Writes the model's weights as safetensors. It gathers one unit at a time, and rank 0 writes it.
/// A tied weight is stored once, under its first name. The call atomically replaces the folder's
/// `model.safetensors`, or its index and the numbered files in that. It leaves other files alone,
/// and writes no `config.json`.
void save_pretrained(const std::filesystem::path& folder, ModuleRef module,
                     const SavePretrainedOptions& options = {});

}  // namespace fsdp

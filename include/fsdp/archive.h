#pragma once

// Reads and writes the files of LibTorch's `torch::save` and `torch::load`, to exchange them with
// programs that don't use libfsdp. Every rank must make these calls, and they throw on every rank
// or on none. Only rank 0 touches the file, and it holds the whole contents in host memory.

#include <fsdp/state_dict.h>
#include <torch/optim/optimizer.h>

#include <filesystem>

namespace fsdp {

/// Writes the whole model to a file that `torch::load` can read, with its tensors on the CPU. If
/// the call fails, a file that was already there is left intact.
void export_archive(ModuleRef module, const std::filesystem::path& file);

/// Does the same for an optimizer. It must be SGD, Adam, AdamW, RMSprop or Adagrad, or a type that
/// was given to `register_optimizer`.
void export_archive(torch::optim::Optimizer& optimizer, const std::filesystem::path& file);

/// Options for `import_archive`.
struct ImportOptions {
  /// Whether a missing or unexpected tensor is an error. A wrong shape is always an error.
  bool strict = true;
};

/// Loads a file that `torch::save` wrote into a sharded model, matching tensors by name. The model
/// doesn't change until all names and shapes have been checked.
LoadReport import_archive(ModuleRef module, const std::filesystem::path& file,
                          const ImportOptions& options = {});

/// Does the same for an optimizer. As with `torch::load`, the optimizer must have the same
/// parameter groups as the one that was saved, with their parameters in the same order.
void import_archive(torch::optim::Optimizer& optimizer, const std::filesystem::path& file);

}  // namespace fsdp

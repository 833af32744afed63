#pragma once

// The files of `torch::save` and `torch::load`, as a program without libfsdp has them. Every rank
// must make these calls, and they throw on every rank or on none. Only rank 0 touches the file, and
// it holds the whole contents in host memory.

#include <fsdp/state_dict.h>
#include <torch/optim/optimizer.h>

#include <filesystem>

namespace fsdp {

/// Its tensors are on the CPU. If it fails, a file that was there is still whole.
void export_archive(ModuleRef module, const std::filesystem::path& file);

/// The optimizer must be a stock element-wise one, or given to `register_optimizer`.
void export_archive(torch::optim::Optimizer& optimizer, const std::filesystem::path& file);

struct ImportOptions {
  /// Whether a missing or unexpected tensor is an error. A wrong shape always is.
  bool strict = true;
};

/// Nothing changes until names and shapes have been checked.
LoadReport import_archive(ModuleRef module, const std::filesystem::path& file,
                          const ImportOptions& options = {});

/// As for `torch::load`, the optimizer must have the same groups, with their parameters in order.
void import_archive(torch::optim::Optimizer& optimizer, const std::filesystem::path& file);

}  // namespace fsdp

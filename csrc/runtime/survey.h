#pragma once

// Looks through a module tree for what `fully_shard` will take. It changes nothing.

#include <torch/nn/module.h>

#include <string>
#include <vector>

#include "runtime/managed.h"

namespace fsdp::detail {

struct Survey {
  /// A parameter, with every entry of a module's table that holds it: several if it is tied.
  struct Found {
    std::string name;
    std::vector<at::Tensor*> entries;
    bool replicated = false;

    [[nodiscard]] const at::Tensor& tensor() const { return *entries.front(); }
  };

  std::vector<Found> fresh;
  std::vector<Found> taken;  ///< By earlier calls.
  std::vector<at::Tensor> buffers;

  /// One line for each thing that all ranks must have alike.
  std::string description;
};

/// Throws if a parameter can't be sharded.
Survey survey(torch::nn::Module& root, int rank);

/// A line such as "parameter 'fc.weight' of float[4, 3]".
std::string describe_tensor(const char* kind, const std::string& name, at::ScalarType dtype,
                            at::IntArrayRef sizes);

}  // namespace fsdp::detail

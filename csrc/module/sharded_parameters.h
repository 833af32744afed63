#pragma once

#include <torch/nn/module.h>

#include <memory>
#include <string>
#include <vector>

#include "param/managed.h"

namespace fsdp::detail {

/// A sharded module's parameters, a tied one only once, for a call that all ranks make together.
struct ShardedParameters {
  struct Entry {
    at::Tensor tensor;
    const Managed* managed = nullptr;  ///< Null for an ignored or frozen one that is in no unit.
  };

  std::shared_ptr<Engine> engine;
  std::vector<Entry> entries;
  /// For the meeting's purpose, so that ranks which passed different modules are told.
  std::string description;
};

/// Only a load may be given parameters that have no values yet.
enum class Intent : std::uint8_t { Read, Load };

/// Throws if a trainable parameter is in no unit, or the units are not all of one world.
ShardedParameters sharded_parameters(const torch::nn::Module& module, const char* caller,
                                     Intent intent = Intent::Read);

}  // namespace fsdp::detail

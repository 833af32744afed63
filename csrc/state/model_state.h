#pragma once

#include <torch/nn/module.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "module/sharded_parameters.h"
#include "state/item.h"

namespace fsdp::detail {

/// A module's parameters and buffers.
struct ModelState {
  std::shared_ptr<Engine> engine;  ///< Null for a plain module.
  std::vector<Item> items;         ///< A tied one only once, under its first name.
  /// Every name, in the order of PyTorch's state dicts, with the number of its item.
  std::vector<std::pair<std::string, std::size_t>> keys;
  /// For the meeting's purpose, so that ranks which passed different modules are told.
  std::string description;
};

/// Throws unless the module is sharded, with all that it trains.
ModelState sharded_model_state(const torch::nn::Module& module, const char* caller,
                               Intent intent = Intent::Read);

/// The same, but a module with no sharded parameter at all is welcome too.
ModelState any_model_state(const torch::nn::Module& module, const char* caller,
                           Intent intent = Intent::Read);

/// Throws for a tensor of a model that a load could not write to.
void require_writable(const Item& item);

/// Throws for a tensor of a model that no file can hold.
void require_dense(const Item& item, const char* caller);

}  // namespace fsdp::detail

#pragma once

// State dicts for models: their parameters and buffers, under the same names as in the plain model.
// Except where noted, every rank must make these calls, and they throw on every rank or on none.

#include <fsdp/module_ref.h>
#include <torch/ordered_dict.h>

#include <cstdint>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

namespace fsdp {

/// Says where a rank's rows lie in the whole tensor. A zero-dim tensor counts as one row.
struct Placement {
  /// The shape of the whole tensor.
  std::vector<std::int64_t> whole_sizes;

  /// The index along dim 0 of this rank's first row.
  std::int64_t first_row = 0;
};

/// Tensors by name. In a full state dict they are whole, and in a sharded one a tensor may hold
/// only this rank's rows.
struct StateDict : torch::OrderedDict<std::string, at::Tensor> {
  /// Makes an empty state dict.
  StateDict() : OrderedDict("Tensor") {}

  /// Makes a state dict of whole tensors, such as a plain model's `named_parameters()`.
  // NOLINTNEXTLINE(*-explicit-constructor): `named_parameters()` is a state dict.
  StateDict(OrderedDict tensors) : OrderedDict(std::move(tensors)) {}

  /// Has an entry for each tensor that holds only this rank's rows. All other tensors are whole.
  std::unordered_map<std::string, Placement> placements;

  /// For each of those that holds only a part of its rows, where that begins from dim 1 on.
  std::unordered_map<std::string, std::vector<std::int64_t>> within_rows;
};

/// Options for the functions that return a model's or an optimizer's state dict.
struct StateDictOptions {
  /// If true, only rank 0 gets the state, and the other ranks get an empty result. It is an error
  /// for a sharded state dict.
  bool rank0_only = false;

  /// If true, tensors move to the CPU as they arrive, so the device holds about one unit at a time.
  bool cpu_offload = false;
};

/// Options for loading a state dict or a checkpoint.
struct LoadOptions {
  /// Whether a missing or unexpected key is an error. A wrong shape is always an error.
  bool strict = true;

  /// If true, rank 0 sends its full state dict to the other ranks, whose own argument is ignored.
  /// It is an error for `load_checkpoint`.
  bool rank0_only = false;
};

/// The keys that didn't match in a load with `strict = false`.
struct LoadReport {
  /// Keys that the model or optimizer has and the source lacks. They keep their values.
  std::vector<std::string> missing;

  /// Keys that only the source has. They were not loaded.
  std::vector<std::string> unexpected;
};

/// Gathers the model, and returns copies of its whole parameters. Buffers and ignored parameters
/// have rank 0's values.
StateDict full_state_dict(ModuleRef module, const StateDictOptions& options = {});

/// Returns copies of this rank's rows of the parameters, and of its own buffers. One rank may call
/// it alone. The result can be loaded only on the same rank, with the same mesh and units.
StateDict sharded_state_dict(ModuleRef module, const StateDictOptions& options = {});

/// Loads a full or sharded state dict, whose tensors may have another device or precision. It
/// throws `UsageError` if the state doesn't fit, and the model is then unchanged.
LoadReport load_state_dict(ModuleRef module, const StateDict& state,
                           const LoadOptions& options = {});

/// Gathers a shard, its gradient, or a tensor computed from them element by element, such as
/// optimizer state. Returns a plain copy of the whole tensor.
at::Tensor full_tensor(const at::Tensor& shard);

/// Does the same for a plain tensor that has the shape of this rank's rows of `parameter`.
at::Tensor full_tensor(const at::Tensor& rows, const at::Tensor& parameter);

/// Returns a copy of `whole` that is sharded like `parameter`, which is the inverse of
/// `full_tensor`. One rank may call it alone. It throws `UsageError` if the shapes differ.
at::Tensor shard_tensor(const at::Tensor& whole, const at::Tensor& parameter);

}  // namespace fsdp

#pragma once

// A model's parameters and buffers, under the plain model's names. Except where noted, every rank
// must make these calls, and they throw on every rank or on none.

#include <fsdp/module_ref.h>
#include <torch/ordered_dict.h>

#include <cstdint>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

namespace fsdp {

/// Where some rows lie in a whole tensor. A zero-dim tensor counts as one row.
struct Placement {
  std::vector<std::int64_t> whole_sizes;
  std::int64_t first_row = 0;
};

struct StateDict : torch::OrderedDict<std::string, at::Tensor> {
  StateDict() : OrderedDict("Tensor") {}
  // NOLINTNEXTLINE(*-explicit-constructor): `named_parameters()` is a state dict.
  StateDict(OrderedDict tensors) : OrderedDict(std::move(tensors)) {}

  /// For each tensor that holds only this rank's rows. The others are whole.
  std::unordered_map<std::string, Placement> placements;
};

struct StateDictOptions {
  /// The other ranks get an empty result. Only for the full kind.
  bool rank0_only = false;
  /// The tensors go to the CPU as they arrive, so the device holds about one unit of them.
  bool cpu_offload = false;
};

struct LoadOptions {
  /// Whether a missing or unexpected key is an error. A wrong shape always is.
  bool strict = true;
  /// Rank 0 sends its full state to the others, whose argument is ignored. Not for files.
  bool rank0_only = false;
};

struct LoadReport {
  std::vector<std::string> missing;     ///< Left as they were.
  std::vector<std::string> unexpected;  ///< Not loaded.
};

/// Copies of the whole parameters, and of rank 0's buffers and ignored parameters.
StateDict full_state_dict(ModuleRef module, const StateDictOptions& options = {});

/// Copies of this rank's shards and of its own buffers. A rank may call it alone.
StateDict sharded_state_dict(ModuleRef module, const StateDictOptions& options = {});

/// Takes either kind, on any device and in any dtype of the same sort. If it throws, the model is
/// as it was.
LoadReport load_state_dict(ModuleRef module, const StateDict& state,
                           const LoadOptions& options = {});

/// A copy of the whole, for an entry of `parameters()`, its gradient, or what was computed from
/// either element by element.
at::Tensor full_tensor(const at::Tensor& shard);

/// The same for a plain tensor whose rows match those of an entry of `parameters()`.
at::Tensor full_tensor(const at::Tensor& rows, const at::Tensor& parameter);

/// The inverse: a copy that keeps only the rows that this rank has of the parameter. A rank may
/// call it alone.
at::Tensor shard_tensor(const at::Tensor& whole, const at::Tensor& parameter);

}  // namespace fsdp

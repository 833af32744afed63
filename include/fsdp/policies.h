#pragma once

#include <c10/core/ScalarType.h>
#include <fsdp/codec.h>

#include <optional>
#include <vector>

namespace fsdp {

/// The dtypes that a unit computes and communicates in. The shards, their gradients and the
/// optimizer's state keep the model's dtype. Only real floating-point tensors are cast, and the
/// module's buffers never are.
struct MixedPrecisionPolicy {
  /// The dtype that the unit is gathered in and computes in, which its member tensors then have.
  /// The default is the model's dtype.
  std::optional<at::ScalarType> param_dtype = std::nullopt;

  /// The dtype that gradients are summed in, both over the ranks and under `no_sync`. The default
  /// is `param_dtype`.
  std::optional<at::ScalarType> reduce_dtype = std::nullopt;

  /// The dtype that `fsdp::call` casts the module's result to. By default it is not cast.
  std::optional<at::ScalarType> output_dtype = std::nullopt;

  /// Whether `fsdp::call` casts the module's arguments to `param_dtype`.
  bool cast_forward_inputs = true;

  /// The positions, counted from 0, of arguments that `fsdp::call` must not cast.
  std::vector<int> exempt_inputs = {};

  /// Encodes the weights for each all-gather, so the unit computes with the decoded values. It
  /// needs a `param_dtype`. Like the next two, it leaves parameters of under two dimensions as they
  /// are.
  CodecPtr param_codec = nullptr;

  /// Encodes each rank's gradients for the reduction. They are summed once they are decoded.
  CodecPtr reduce_codec = nullptr;

  /// Encodes the parameters that are frozen at `fully_shard`, for good. Their entries of
  /// `parameters()` then hold the bytes, and their member tensors the decoded values.
  CodecPtr frozen_codec = nullptr;

  /// Returns whether any of the three codecs is set.
  [[nodiscard]] bool has_codec() const { return param_codec || reduce_codec || frozen_codec; }
};

/// Keeps the shards and their gradients in host memory, so the optimizer steps on the CPU.
struct CPUOffloadPolicy {
  /// Whether that memory is pinned, which lets the copies overlap with the device's work.
  bool pin_memory = true;
};

}  // namespace fsdp

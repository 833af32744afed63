#pragma once

// What kind of operator the trap has caught, from its schema and tags.

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>
#include <vector>

namespace fsdp::detail {

enum class OpKind : std::uint8_t {
  Metadata,     ///< Reads only shapes and options, and autograd doesn't record it.
  View,         ///< Touches no data either, but autograd records it.
  Rebind,       ///< Gives a tensor other memory.
  Repack,       ///< cuDNN's: moves RNN weights into one buffer, which only saves it a copy.
  ElementWise,  ///< On a shard, gives those rows of the result on the whole.
  Composite,    ///< Made of other operators, which can be judged one by one.
  Whole,        ///< The rest: reductions, random fills, products, indexing.
};

enum class Access : std::uint8_t { None, Read, Write };

struct OpTraits {
  OpKind kind = OpKind::Whole;
  bool returns_data = false;   ///< False for `equal` or `item`, which autograd can't record.
  bool recurrent = false;      ///< An RNN layer, which passes shards for its weights.
  std::vector<Access> access;  ///< To the data of each argument.
};

/// Whether a view picks some rows of its first argument, and not just some columns of every row.
bool picks_rows(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

/// Cached for each thread. The reference stays valid while the operator is registered.
const OpTraits& traits_of(const c10::OperatorHandle& op);

}  // namespace fsdp::detail

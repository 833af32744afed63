#pragma once

// What kind of operator the trap has caught, from its schema and tags.

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>
#include <vector>

namespace fsdp::detail {

enum class OpKind : std::uint8_t {
  Metadata,     ///< Reads only shapes and options, and autograd doesn't record it.
  Like,         ///< The same, but its result has its argument's shape.
  View,         ///< Touches no data either, but autograd records it.
  Rebind,       ///< Gives a tensor other memory.
  Repack,       ///< RNN layers ask this before they move their weights into one buffer.
  Allocation,   ///< Asks the allocator about its argument's memory, or tells it.
  Export,       ///< `numpy()` and `tolist()` call these, and take the result's raw pointer.
  ElementWise,  ///< On a shard, gives those rows of the result on the whole.
  Composite,    ///< A view or a copy, made of other operators that can be judged one by one.
  Whole,        ///< The rest: reductions, random fills, products, indexing.
};

enum class Access : std::uint8_t { None, Read, Write };

/// How a reduction over all elements follows from the ranks' results on their own.
enum class Combine : std::uint8_t {
  Never,
  Again,  ///< The same operator, on the ranks' results.
  Sum,
  Mean,
  Norms,     ///< One for each tensor in a list.
  Overflow,  ///< A gradient scaler's: it unscales a list, and sets a flag.
};

struct OpTraits {
  OpKind kind = OpKind::Whole;
  Combine combine = Combine::Never;
  bool returns_data = false;  ///< False for `equal` or `item`, which autograd can't record.
  bool writes = false;
  bool random = false;
  bool copies = false;  ///< `clone`, or `to` another dtype or device.
  bool detaches = false;
  bool recurrent = false;  ///< An RNN layer, which passes shards for its weights.
  bool batch_norm = false;
  bool product = false;       ///< Of matrices, or made of such: what low precision is for.
  bool derivative = false;    ///< A backward kernel, whose dtypes its forward has chosen.
  bool makes_new = false;     ///< With the options of its first argument, as `new_zeros` does.
  bool overwrites = false;    ///< Its first argument, without reading it.
  bool communicates = false;  ///< A collective of c10d's, whose schema hides what it writes.
  bool zeroes = false;
  bool in_place = false;     ///< It returns its first argument, which it writes.
  bool keeps_dtype = false;  ///< Arithmetic whose result has the dtype of real operands.
  std::size_t results = 0;
  std::uint64_t digest = 0;      ///< Of its name.
  std::vector<Access> access{};  ///< To the data of each argument.

  [[nodiscard]] bool may_alias() const { return kind == OpKind::View || kind == OpKind::Composite; }
};

/// Cached for each thread. The reference stays valid while the operator is registered.
const OpTraits& traits_of(const c10::OperatorHandle& op);

}  // namespace fsdp::detail

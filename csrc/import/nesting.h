#pragma once

// How a call's tensors and numbers nest in tuples, lists and dicts. PyTorch calls it a pytree.

#include <vector>

#include "import/arguments.h"

namespace fsdp::detail::importing {

struct Nesting {
  enum class Kind : std::uint8_t { Leaf, Tuple, List, Dict };

  /// From an `in_spec` or `out_spec`, and the fields of each named tuple. Throws Malformed.
  static Nesting read(const std::string& spec, const Json& named_tuples);

  [[nodiscard]] std::size_t leaf_count() const;

  /// What follows a name to reach a child, such as "[0]", "['key']" or ".field".
  [[nodiscard]] std::vector<std::string> spellings_of(std::size_t child) const;

  /// The elements of a value that nests in this way, in the children's order. Nothing if it
  /// doesn't.
  [[nodiscard]] std::optional<Values> split(const c10::IValue& value) const;

  /// Takes its leaves from `next` on.
  [[nodiscard]] c10::IValue build(Values::iterator& next) const;

  Kind kind = Kind::Leaf;
  std::vector<Nesting> children{};
  Values keys{};  ///< Of a dict, or the fields of a named tuple.
};

/// The elements of a tuple or list, the values of a dict, or else the one value.
Values elements_of(const c10::IValue& result);

}  // namespace fsdp::detail::importing

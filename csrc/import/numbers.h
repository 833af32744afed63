#pragma once

// Python's arithmetic on ints, floats and bools, with which an exported graph computes its sizes.

#include <ATen/core/ivalue.h>

#include <functional>
#include <span>
#include <string_view>

namespace fsdp::detail::importing {

using Values = std::vector<c10::IValue>;
using NumberFunction = std::function<c10::IValue(std::span<const c10::IValue>)>;

/// Takes a name of Python's, torch's or SymPy's, such as "_operator.add", "torch.sym_max" or
/// "FloorDiv". Returns null if it knows none. The function throws Malformed for wrong operands.
/// Where Python would raise or need more than 64 bits, its result is a float.
NumberFunction number_function(std::string_view name);

double as_float(const c10::IValue& number);

}  // namespace fsdp::detail::importing

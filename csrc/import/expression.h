#pragma once

// The conditions that export puts on the sizes of inputs are text. Some are Python, as in
// "L['x'].size()[0] % 2 == 0", and some are SymPy, as in "Mul(Integer(2), Symbol('s0'))".

#include <functional>
#include <string>
#include <string_view>

#include "import/numbers.h"

namespace fsdp::detail::importing {

/// Gives the value of a symbol such as "s0", or of a source such as "L['x'].size()[0]".
using Lookup = std::function<c10::IValue(const std::string& variable)>;

/// It knows numbers, variables, Python's operators and the functions of `number_function`. Throws
/// Malformed for anything else.
c10::IValue evaluate(std::string_view text, const Lookup& lookup);

}  // namespace fsdp::detail::importing

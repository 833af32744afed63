#pragma once

#include <ATen/core/ivalue.h>

#include <map>
#include <string>

namespace fsdp {

/// Each is None, a bool, an integer, a double, a string, or a list, tuple or dict of those, with
/// strings or integers as keys. A checkpoint's values may also be tensors.
using Values = std::map<std::string, c10::IValue>;

}  // namespace fsdp

#pragma once

#include <ATen/core/ivalue.h>

#include <map>
#include <string>

namespace fsdp {

/// Each is None, a bool, an integer, a double, a string, or a list or tuple of those. A
/// checkpoint's values may also be tensors.
using Values = std::map<std::string, c10::IValue>;

}  // namespace fsdp

#pragma once

#include <ATen/core/ivalue.h>

#include <map>
#include <string>

namespace fsdp {

/// Named values, for optimizer options and for data of your own in a checkpoint. Each is None, a
/// bool, an integer, a double, a string, or a list, tuple or dict of those. A dict's keys are
/// strings or integers. A checkpoint's values may also be tensors.
using Values = std::map<std::string, c10::IValue>;

}  // namespace fsdp

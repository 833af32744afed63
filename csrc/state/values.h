#pragma once

// Values as JSON. What JSON lacks is an object with one key that says what it is.

#include <fsdp/values.h>

#include "state/files/json.h"

namespace fsdp::detail {

/// Throws for a type that `Values` doesn't allow, and for a tensor.
Json encode_values(const Values& values);
Values decode_values(const Json& json);

}  // namespace fsdp::detail

#pragma once

// Export inlines the `forward` of a `torch.autograd.Function` and drops its `backward`. Such a
// graph would train with other gradients, and only the debugging notes on its nodes give it away.

#include <string>

#include "state/files/json.h"

namespace fsdp::detail::importing {

/// Takes a node's metadata. Returns where such a `forward` made the node, or an empty string.
std::string custom_function_in(const Json& metadata);

}  // namespace fsdp::detail::importing

#pragma once

#include <chrono>
#include <string>

#include "comm/transport/transport.h"

namespace fsdp::detail {

/// Returns a new group in which the ranks on each host share memory, if all ranks of the Gloo group
/// can, and else that group. They all call it. `choice` is FSDP_BACKEND: "gloo" rules it out, and
/// "shm" makes it an error to go without.
Backend share_memory(const Backend& gloo, const std::string& choice,
                     std::chrono::milliseconds timeout);

}  // namespace fsdp::detail

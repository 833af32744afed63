#pragma once

#include <fsdp/world.h>

#include "comm/transport/communicators.h"

namespace fsdp::detail {

/// A world on the groups in `options`. With `programs_group`, those are NCCL groups that were made
/// for the library beside the program's own, and it shuts them down at exit.
World make_world(const InitOptions& options, const GroupIfOpen& programs_group, bool as_default);

}  // namespace fsdp::detail

#pragma once

// A process runs one save at a time in the background.

#include <fsdp/checkpoint.h>

#include <functional>

namespace fsdp::detail {

/// An exit with status 0 waits for the work, and fails if that did and nobody was told.
PendingSave run_in_background(std::function<void()> work);

/// Its error stays with its PendingSave.
void wait_for_background();

}  // namespace fsdp::detail

#pragma once

// A process runs one save at a time in the background.

#include <fsdp/checkpoint.h>

#include <functional>

namespace fsdp::detail {

class Peers;

/// An exit with status 0 waits for the work, and fails if that did and nobody was told.
PendingSave run_in_background(std::function<void()> work);

/// It throws nothing, so a rank may call it alone.
void wait_for_background();

/// Waits, and returns whether a save has failed and nobody has been told.
bool has_unheard_failure();

/// Throws on every rank if an earlier save has failed, and some rank has not been told.
void report_failed_saves(Peers& peers);

}  // namespace fsdp::detail

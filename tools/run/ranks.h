#pragma once

#include <string>
#include <vector>

namespace fsdp::run {

/// Starts the ranks and waits until all have ended. Returns the exit status of the first that
/// failed, 128 plus the number of a signal that ended the job, or 0.
int run_ranks(int count, const std::vector<std::string>& command);

}  // namespace fsdp::run

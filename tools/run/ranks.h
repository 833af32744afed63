#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace fsdp::run {

struct Options {
  int ranks = 0;
  int max_restarts = 0;
  std::chrono::seconds grace{30};  ///< From a signal that asks the ranks to stop until the kill.
  std::vector<std::string> command{};
};

/// Starts the ranks and waits until all have ended, and does so again after a failure. Returns the
/// exit status of the first that failed in the last attempt, 128 plus the number of a signal that
/// ended the job, or 0.
int run_ranks(const Options& options);

}  // namespace fsdp::run

#include <catch2/catch_session.hpp>
#include <iostream>
#include <sstream>

#include "support/world.h"

// After a failure the ranks may be out of step, so each stops at its first and reports it, whole
// and under its own name.
int main(int argc, char** argv) try {
  Catch::Session session;
  session.configData().runOrder = Catch::TestRunOrder::Declared;
  session.configData().abortAfter = 1;
  session.configData().rngSeed = 1;
  if (const int status = session.applyCommandLine(argc, argv); status != 0) {
    return status;
  }
  const int rank = fsdp::test::rank();
  std::ostringstream report;
  std::streambuf* const terminal = std::cout.rdbuf(report.rdbuf());
  const int status = session.run();
  std::cout.rdbuf(terminal);
  if (status != 0 || rank == 0) {
    std::cout << "rank " + std::to_string(rank) + ":\n" + report.str() << std::flush;
  }
  return status;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

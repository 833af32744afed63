#include <ATen/Context.h>

#include <catch2/catch_session.hpp>
#include <iostream>
#include <sstream>

#include "support/checker.h"
#include "support/world.h"

using fsdp::test::Checker;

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
  at::globalContext().setAllowTF32CuDNN(false);  // Its rounding would exceed the tolerances.
  const int rank = fsdp::test::rank();
  std::ostringstream report;
  std::streambuf* const terminal = std::cout.rdbuf(report.rdbuf());
  std::optional<Checker::On> logged;
  if (fsdp::test::is_checked()) {
    logged.emplace(0);
  }
  int status = session.run();
  if (logged && !Checker::instance()->take_faults().empty()) {
    report << "The ordering checker found faults.\n";
    status = 1;
  }
  std::cout.rdbuf(terminal);
  if (status != 0 || rank == 0) {
    std::cout << "rank " + std::to_string(rank) + ":\n" + report.str() << std::flush;
  }
  return status;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

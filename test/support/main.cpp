#include <ATen/Context.h>
#include <c10/util/env.h>

#include <catch2/catch_session.hpp>
#include <catch2/catch_test_case_info.hpp>
#include <catch2/reporters/catch_reporter_event_listener.hpp>
#include <catch2/reporters/catch_reporter_registrars.hpp>
#include <fstream>
#include <iostream>
#include <sstream>

#include "device/device.h"
#include "support/world.h"

namespace {

// With FSDP_TEST_PROGRESS, a folder, each rank lists there the cases that it has begun. So whoever
// runs the suite can go on after one that has failed or crashed.
class Progress final : public Catch::EventListenerBase {
 public:
  using EventListenerBase::EventListenerBase;

  void testCaseStarting(const Catch::TestCaseInfo& test) override {
    if (const auto folder = c10::utils::get_env("FSDP_TEST_PROGRESS")) {
      std::ofstream(c10::str(*folder, "/", fsdp::test::rank()), std::ios::app) << test.name << '\n';
    }
  }

  // Nothing can be asserted here, and the checker has printed the first fault.
  void testCaseEnded(const Catch::TestCaseStats& stats) override {
    if (stats.totals.assertions.allOk() && !fsdp::sim::take_faults().empty()) {
      std::cerr << "The checker found faults in: " + stats.testInfo->name + "\n";
      std::_Exit(1);
    }
  }
};

}  // namespace

CATCH_REGISTER_LISTENER(Progress)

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
  const fsdp::sim::WatchHost watched;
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

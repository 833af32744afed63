#include <CLI/CLI.hpp>

#include <exception>
#include <iostream>

#include "ranks.h"

namespace {

int run(int argc, char** argv) {
  constexpr int kMaxRanks = 4096;
  constexpr int kUsage = 2;
  constexpr int kMaxCount = 1'000'000;
  fsdp::run::Options options;
  CLI::App app("Runs PROGRAM as N ranks on this host. If one fails, it stops the rest.",
               "fsdp-run");
  app.usage("Usage: fsdp-run -n N [OPTIONS] PROGRAM [ARGUMENTS...]");
  app.footer("Each rank gets an equal share of the cores, unless OMP_NUM_THREADS is set.");
  app.add_option("-n,--ranks", options.ranks, "The number of ranks")
      ->required()
      ->check(CLI::Range(1, kMaxRanks));
  app.add_option("--max-restarts", options.max_restarts,
                 "After a failure, start all ranks again, up to so many times")
      ->check(CLI::Range(0, kMaxCount));
  app.add_option_function<int>(
         "--grace", [&](int seconds) { options.grace = std::chrono::seconds(seconds); },
         "Seconds that ranks get to stop after a signal (30)")
      ->check(CLI::Range(1, kMaxCount));
  app.prefix_command();
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsage;
  }
  std::vector<std::string>& command = options.command;
  command = app.remaining();
  if (!command.empty() && command.front() == "--") {
    command.erase(command.begin());
  }
  if (command.empty() || command.front().starts_with('-')) {
    std::cerr << "fsdp-run: "
              << (command.empty() ? "no program was given" : "unknown option " + command.front())
              << "\nUsage: fsdp-run -n N [OPTIONS] PROGRAM [ARGUMENTS...]\n";
    return kUsage;
  }
  return fsdp::run::run_ranks(options);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "fsdp-run: " << error.what() << '\n';
    return 1;
  }
}

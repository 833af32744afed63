#include <CLI/CLI.hpp>

#include <exception>
#include <iostream>

#include "ranks.h"

namespace {

int run(int argc, char** argv) {
  constexpr int kMaxRanks = 4096;
  constexpr int kUsage = 2;
  int count = 0;
  CLI::App app("Runs PROGRAM as N ranks on this host. If one fails, it stops the rest.",
               "fsdp-run");
  app.usage("Usage: fsdp-run -n N PROGRAM [ARGUMENTS...]");
  app.footer("Each rank gets an equal share of the cores, unless OMP_NUM_THREADS is set.");
  app.add_option("-n,--ranks", count, "The number of ranks")
      ->required()
      ->check(CLI::Range(1, kMaxRanks));
  app.prefix_command();
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsage;
  }
  std::vector<std::string> command = app.remaining();
  if (!command.empty() && command.front() == "--") {
    command.erase(command.begin());
  }
  if (command.empty() || command.front().starts_with('-')) {
    std::cerr << "fsdp-run: "
              << (command.empty() ? "no program was given" : "unknown option " + command.front())
              << "\nUsage: fsdp-run -n N PROGRAM [ARGUMENTS...]\n";
    return kUsage;
  }
  return fsdp::run::run_ranks(count, command);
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

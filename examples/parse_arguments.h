#pragma once

#include <CLI/CLI.hpp>

#include <cstdlib>
#include <optional>
#include <sstream>
#include <string>

/// Returns the status to exit with instead, after `--help` or a mistake.
inline std::optional<int> parse_arguments(CLI::App& app, int argc, char** argv) {
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    // Every rank parses the same arguments; one copy of the answer is enough.
    const char* const rank = std::getenv("RANK");  // NOLINT(concurrency-mt-unsafe): no threads yet.
    std::ostringstream unheard;
    const bool first = rank == nullptr || std::string(rank) == "0";
    return (first ? app.exit(error) : app.exit(error, unheard, unheard)) == 0 ? 0 : 2;
  }
  return std::nullopt;
}

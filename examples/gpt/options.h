#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace gpt {

struct Options {
  std::filesystem::path text;
  std::int64_t steps = 700;
  std::int64_t batch = 16;
  std::int64_t context = 64;
  std::int64_t width = 128;
  std::int64_t blocks = 4;
  double learning_rate = 2e-3;
  std::uint64_t seed = 1;
  std::string prompt = "The ";
  std::int64_t sample_bytes = 400;
  std::filesystem::path checkpoint_dir;
  std::int64_t checkpoint_every = 100;
  std::int64_t memory_every = 0;  ///< 0 for never.
};

/// Returns the status to exit with instead, after `--help` or a mistake.
std::optional<int> parse_options(int argc, char** argv, Options& options);

}  // namespace gpt

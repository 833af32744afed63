#pragma once

#include <cstdint>
#include <filesystem>
#include <stdexcept>
#include <string>

namespace gan {

struct Options {
  std::filesystem::path images;
  std::filesystem::path out = "gan-output";
  std::int64_t steps = 1000;
  std::int64_t batch = 48;
  std::int64_t width = 16;
  std::uint64_t seed = 1;
  bool double_precision = false;

  [[nodiscard]] std::size_t batch_among(int ranks) const {
    if (batch % ranks != 0) {
      throw std::runtime_error("--batch must be a multiple of the number of ranks, " +
                               std::to_string(ranks));
    }
    return batch / ranks;
  }
};

/// plain.cpp and sharded.cpp each define it.
void train(const Options& options);

}  // namespace gan

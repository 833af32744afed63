#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace llama {

struct Options {
  std::filesystem::path model;
  std::filesystem::path tokens;
  std::filesystem::path export_dir;
  std::filesystem::path checkpoint_dir;
  std::int64_t checkpoint_every = 100;
  std::int64_t steps = 100;
  std::int64_t warmup = 10;
  std::int64_t batch = 8;
  std::int64_t micro_batch = 2;
  std::int64_t context = 256;
  double learning_rate = 2e-5;
  double weight_decay = 0.1;
  double max_grad_norm = 1;
  std::uint64_t seed = 0;
  std::string dtype = "fp32";
  std::string optimizer = "adamw";
  bool step_in_backward = false;
  bool quantize_communication = false;
  std::int64_t lora = 0;  ///< The adapters' rank, or 0 to train the whole model.
  bool quantize_base = false;
  bool in_order = false;
  bool from_scratch = false;
  bool recompute = false;
  bool offload = false;
  int estimate = 0;  ///< The number of ranks to estimate for, in place of training.
};

/// What differs between the programs that take these options.
struct Program {
  std::string name;
  std::string purpose;
  std::string model;          ///< What its first argument is.
  bool builds_model = false;  ///< Whether it has `--from-scratch` and `--lora`.
};

/// Returns the status to exit with instead, after `--help` or a mistake.
std::optional<int> parse_options(const Program& program, int argc, char** argv, Options& options);

}  // namespace llama

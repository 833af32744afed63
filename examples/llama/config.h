#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace llama {

/// Stretches the rotary embedding's long wavelengths, or with no `original_context`, all of them.
struct RopeScaling {
  double factor = 1;
  double low_frequency_factor = 0;
  double high_frequency_factor = 0;
  std::optional<double> original_context;
};

struct Config {
  std::int64_t vocabulary = 0;
  std::int64_t width = 0;
  std::int64_t hidden_width = 0;
  std::int64_t layers = 0;
  std::int64_t heads = 0;
  std::int64_t key_value_heads = 0;
  std::int64_t head_width = 0;
  std::optional<std::int64_t> padding_token;
  std::optional<std::int64_t> sliding_window;
  double norm_epsilon = 0;
  double init_deviation = 0;
  double attention_dropout = 0;
  double rope_theta = 0;
  RopeScaling rope_scaling;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool tied_head = false;
};

/// Reads the folder's config.json. Throws for whatever the model here would get wrong.
Config read_config(const std::filesystem::path& folder);

/// Reads only the number of tokens from it, for a model of any kind.
std::int64_t read_vocabulary(const std::filesystem::path& folder);

/// Throws if `transformers` would load other weights from the folder than an export leaves there.
void check_export_folder(const std::filesystem::path& folder);

/// Copies the configuration and the tokenizer, for weights that are saved in fp32.
void copy_companions(const std::filesystem::path& from, const std::filesystem::path& to);

}  // namespace llama

#include "llama/config.h"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>

namespace llama {
namespace {

using Json = nlohmann::json;

Json read_json(const std::filesystem::path& path) {
  constexpr std::uintmax_t kMaxBytes = 1'000'000;
  constexpr int kMaxNesting = 64;
  constexpr int kMaxObjects = 10'000;
  std::ifstream file(path);
  if (!file || !std::filesystem::is_regular_file(path)) {
    throw std::runtime_error("it can't be read. Give the folder of a Hugging Face model");
  }
  if (std::filesystem::file_size(path) > kMaxBytes) {
    throw std::runtime_error(fmt::format("it has more than {} bytes", kMaxBytes));
  }
  int objects = 0;
  Json json = Json::parse(file, [&](int depth, Json::parse_event_t event, const Json& /*value*/) {
    objects += event == Json::parse_event_t::object_start ? 1 : 0;
    if (depth > kMaxNesting || objects > kMaxObjects) {
      throw std::runtime_error(fmt::format("it is nested more than {} deep, or has over {} objects",
                                           kMaxNesting, kMaxObjects));
    }
    return true;
  });
  if (!json.is_object()) {
    throw std::runtime_error("it holds no JSON object");
  }
  return json;
}

// A null counts as absent.
class Fields {
 public:
  explicit Fields(Json object) : object_(std::move(object)) {}

  [[nodiscard]] bool mentions(const char* key) const { return object_.contains(key); }
  [[nodiscard]] bool has(const char* key) const {
    return object_.contains(key) && !object_[key].is_null();
  }

  /// Whether it is there, and no empty object or list.
  [[nodiscard]] bool has_any(const char* key) const { return has(key) && !object_[key].empty(); }
  [[nodiscard]] bool has_parts() const { return std::ranges::any_of(object_, &Json::is_object); }

  [[nodiscard]] bool lists(const char* key, const char* word) const {
    require(key, object_[key].is_array(), "a list");
    return std::count(object_[key].begin(), object_[key].end(), word) > 0;
  }

  void require(const char* key, bool holds, const std::string& expected) const {
    if (!holds) {
      throw std::runtime_error(fmt::format("{} is {}; expected {}", key,
                                           has(key) ? object_[key].dump() : "missing", expected));
    }
  }

  [[nodiscard]] std::int64_t count(const char* key, std::int64_t otherwise = 0,
                                   std::int64_t least = 1) const {
    constexpr std::int64_t kMost = 1'000'000'000;
    const bool given = has(key) && object_[key].is_number_integer();
    const auto value = given ? object_[key].get<std::int64_t>() : otherwise;
    require(key, given == has(key) && value >= least && value <= kMost,
            fmt::format("a whole number from {} to {}", least, kMost));
    return value;
  }

  /// Here a null is an error, as in `transformers`.
  [[nodiscard]] std::int64_t size(const char* key, std::int64_t otherwise) const {
    return count(key, mentions(key) ? 0 : otherwise);
  }

  [[nodiscard]] double number(const char* key, double otherwise = -1) const {
    const bool given = has(key) && object_[key].is_number();
    const double value = given ? object_[key].get<double>() : otherwise;
    require(key, given == has(key) && value >= 0, "a number that is not negative");
    return value;
  }

  [[nodiscard]] double positive(const char* key, double otherwise = -1) const {
    require(key, number(key, otherwise) > 0, "a positive number");
    return number(key, otherwise);
  }

  [[nodiscard]] bool flag(const char* key) const {
    require(key, !has(key) || object_[key].is_boolean(), "true or false");
    return has(key) && object_[key].get<bool>();
  }

  [[nodiscard]] std::string text(const char* key, const std::string& otherwise = "") const {
    require(key, !has(key) || object_[key].is_string(), "a string");
    return has(key) ? object_[key].get<std::string>() : otherwise;
  }

  [[nodiscard]] Fields part(const char* key) const {
    require(key, !has(key) || object_[key].is_object(), "an object");
    return Fields(has(key) ? object_[key] : Json::object());
  }

 private:
  Json object_;
};

// What `transformers` takes for a key that the file leaves out.
struct Defaults {
  std::int64_t vocabulary;
  std::int64_t hidden_width;
  std::optional<std::int64_t> key_value_heads;  // Or as many as there are heads.
  double positions;
};

Defaults defaults_of(const std::string& type) {
  if (type == "mistral") {
    return {
        .vocabulary = 32'000, .hidden_width = 14'336, .key_value_heads = 8, .positions = 131'072};
  }
  if (type == "qwen2") {
    return {
        .vocabulary = 151'936, .hidden_width = 22'016, .key_value_heads = 32, .positions = 32'768};
  }
  return {.vocabulary = 32'000, .hidden_width = 11'008, .key_value_heads = {}, .positions = 2048};
}

// Unset if no layer has one.
std::optional<std::int64_t> sliding_window_of(const Fields& fields, const std::string& type,
                                              std::int64_t layers) {
  bool slides = type == "mistral" || (type == "qwen2" && fields.flag("use_sliding_window"));
  if (fields.has("layer_types")) {
    slides = slides && fields.lists("layer_types", "sliding_attention");
  } else if (type == "qwen2") {
    slides = slides && fields.count("max_window_layers", 28, 0) < layers;
  }
  if (!slides || (fields.mentions("sliding_window") && !fields.has("sliding_window"))) {
    return std::nullopt;
  }
  return fields.count("sliding_window", 4096);
}

// Older files have rope_scaling and rope_theta side by side.
void read_rope(const Fields& fields, const Defaults& defaults, Config& config) {
  const char* const name = fields.has_any("rope_scaling") ? "rope_scaling" : "rope_parameters";
  const Fields rope = fields.part(name);
  fields.require(name, !rope.has_parts(), "one rotary embedding for all layers");
  config.rope_theta = rope.positive("rope_theta", fields.positive("rope_theta", 10'000));
  for (const Fields* const place : {&fields, &rope}) {
    place->require("partial_rotary_factor", place->number("partial_rotary_factor", 1) == 1, "1");
  }
  const char* const key = rope.has("rope_type") ? "rope_type" : "type";
  const std::string type = rope.text(key, "default");
  rope.require(key, type == "default" || type == "linear" || type == "llama3",
               "the rotary embedding default, linear or llama3");
  config.rope_scaling.factor = type == "default" ? 1 : rope.positive("factor");
  if (type == "llama3") {
    RopeScaling& scaling = config.rope_scaling;
    scaling.low_frequency_factor = rope.positive("low_freq_factor");
    scaling.high_frequency_factor = rope.positive("high_freq_factor");
    const char* const original = "original_max_position_embeddings";
    scaling.original_context = fields.positive(
        original,
        rope.positive(original, fields.positive("max_position_embeddings", defaults.positions)));
    rope.require("high_freq_factor", scaling.high_frequency_factor > scaling.low_frequency_factor,
                 "more than low_freq_factor");
  }
}

Config config_from(const Fields& fields) {
  const std::string type = fields.text("model_type");
  fields.require("model_type", type == "llama" || type == "mistral" || type == "qwen2",
                 "llama, mistral or qwen2");
  const std::string activation = fields.text("hidden_act", "silu");
  fields.require("hidden_act", activation == "silu" || activation == "swish", "silu");
  for (const char* const key : {"quantization_config", "per_layer_config", "configuration_files"}) {
    fields.require(key, !fields.has_any(key), "none");
  }
  fields.require("is_causal", !fields.has("is_causal") || fields.flag("is_causal"), "true");
  const Defaults defaults = defaults_of(type);
  const bool is_llama = type == "llama";

  Config config;
  config.vocabulary = fields.size("vocab_size", defaults.vocabulary);
  config.width = fields.size("hidden_size", 4096);
  config.hidden_width = fields.size("intermediate_size", defaults.hidden_width);
  config.layers = fields.size("num_hidden_layers", 32);
  config.heads = fields.size("num_attention_heads", 32);
  config.key_value_heads =
      fields.count("num_key_value_heads", fields.mentions("num_key_value_heads")
                                              ? config.heads
                                              : defaults.key_value_heads.value_or(config.heads));
  fields.require("num_key_value_heads", config.heads % config.key_value_heads == 0,
                 "a divisor of num_attention_heads");
  config.head_width = fields.count("head_dim", config.width / config.heads);
  fields.require("head_dim", config.head_width % 2 == 0, "heads of an even width");
  if (fields.has("pad_token_id")) {
    config.padding_token = fields.count("pad_token_id", 0, -config.vocabulary);
    fields.require("pad_token_id", config.padding_token < config.vocabulary,
                   "a token of the vocabulary");
  }
  config.sliding_window = sliding_window_of(fields, type, config.layers);
  config.norm_epsilon = fields.number("rms_norm_eps", 1e-6);
  config.init_deviation = fields.number("initializer_range", 0.02);
  config.attention_dropout = fields.number("attention_dropout", 0);
  fields.require("attention_dropout", config.attention_dropout < 1, "less than 1");
  config.output_bias = is_llama && fields.flag("attention_bias");
  config.qkv_bias = config.output_bias || type == "qwen2";
  config.mlp_bias = is_llama && fields.flag("mlp_bias");
  config.tied_head = fields.flag("tie_word_embeddings");
  read_rope(fields, defaults, config);
  return config;
}

// Reads the folder's config.json, and names that file in any error.
template <typename Read>
auto in_config(const std::filesystem::path& folder, const Read& read) {
  const std::filesystem::path path = folder / "config.json";
  try {
    return read(Fields(read_json(path)));
  } catch (const std::exception& error) {
    throw std::runtime_error(fmt::format("{}: {}", path.string(), error.what()));
  }
}

}  // namespace

Config read_config(const std::filesystem::path& folder) {
  return in_config(folder, config_from);
}

std::int64_t read_vocabulary(const std::filesystem::path& folder) {
  return in_config(folder, [](const Fields& fields) { return fields.count("vocab_size"); });
}

void check_export_folder(const std::filesystem::path& folder) {
  if (std::filesystem::exists(folder / "config.json")) {
    in_config(folder, [](const Fields& fields) {
      fields.require("transformers_weights", !fields.has("transformers_weights"),
                     "none, since a load would pass the export over. Export to another folder");
    });
  }
  if (std::filesystem::exists(folder / "adapter_config.json")) {
    throw std::runtime_error(fmt::format(
        "{} holds an adapter, which a load would apply to the export. Export to another folder",
        folder.string()));
  }
}

void copy_companions(const std::filesystem::path& from, const std::filesystem::path& to) {
  Json config = read_json(from / "config.json");
  config.erase("torch_dtype");
  config.erase("transformers_weights");
  config["dtype"] = "float32";
  // By a rename: the old one may be the original, or a link into a download cache.
  const auto replace = [&](const char* name, const std::string& contents) {
    const std::filesystem::path draft = to / fmt::format(".{}.draft", name);
    if (std::ofstream file(draft, std::ios::binary); !(file << contents << std::flush)) {
      throw std::runtime_error("can't write " + draft.string());
    }
    std::filesystem::rename(draft, to / name);
  };
  replace("config.json", config.dump(2) + "\n");
  for (const char* const name :
       {"generation_config.json", "tokenizer.json", "tokenizer.model", "tokenizer_config.json",
        "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt",
        "chat_template.jinja"}) {
    if (std::ifstream file(from / name, std::ios::binary); file) {
      replace(name, std::string(std::istreambuf_iterator<char>(file), {}));
    }
  }
}

}  // namespace llama

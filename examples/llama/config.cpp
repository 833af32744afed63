#include "llama/config.h"

#include <fmt/format.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>

namespace llama {
namespace {

using Json = nlohmann::json;

Json read_json(const std::filesystem::path& path) {
  std::ifstream file(path);
  if (!file || !std::filesystem::is_regular_file(path)) {
    throw std::runtime_error("it can't be read. Give the folder of a Hugging Face model");
  }
  Json json = Json::parse(file);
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

// Older files have rope_scaling and rope_theta side by side.
void read_rope(const Fields& fields, Config& config) {
  const Fields rope = fields.part(fields.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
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
    scaling.original_context = rope.positive("original_max_position_embeddings");
    rope.require("high_freq_factor", scaling.high_frequency_factor > scaling.low_frequency_factor,
                 "more than low_freq_factor");
  }
}

Config config_from(const Fields& fields) {
  const std::string type = fields.text("model_type");
  fields.require("model_type", type == "llama" || type == "mistral" || type == "qwen2",
                 "llama, mistral or qwen2");
  fields.require("hidden_act", fields.text("hidden_act", "silu") == "silu", "silu");
  fields.require("quantization_config", !fields.has("quantization_config"), "none");
  const bool is_llama = type == "llama";

  Config config;
  config.vocabulary = fields.count("vocab_size");
  config.width = fields.count("hidden_size");
  config.hidden_width = fields.count("intermediate_size");
  config.layers = fields.count("num_hidden_layers");
  config.heads = fields.count("num_attention_heads");
  config.key_value_heads = fields.count("num_key_value_heads", config.heads);
  fields.require("num_key_value_heads", config.heads % config.key_value_heads == 0,
                 "a divisor of num_attention_heads");
  config.head_width = fields.count("head_dim", config.width / config.heads);
  fields.require("head_dim", config.head_width % 2 == 0, "heads of an even width");
  if (fields.has("pad_token_id")) {
    config.padding_token = fields.count("pad_token_id", 0, -config.vocabulary);
    fields.require("pad_token_id", config.padding_token < config.vocabulary,
                   "a token of the vocabulary");
  }
  if (fields.has("sliding_window") && (type == "mistral" || fields.flag("use_sliding_window"))) {
    config.sliding_window = fields.count("sliding_window");
  } else if (!fields.mentions("sliding_window") &&
             (type == "mistral" || fields.flag("use_sliding_window"))) {
    config.sliding_window = 4096;
  }
  config.norm_epsilon = fields.number("rms_norm_eps", 1e-6);
  config.init_deviation = fields.number("initializer_range", 0.02);
  config.attention_dropout = fields.number("attention_dropout", 0);
  fields.require("attention_dropout", config.attention_dropout < 1, "less than 1");
  config.output_bias = is_llama && fields.flag("attention_bias");
  config.qkv_bias = config.output_bias || type == "qwen2";
  config.mlp_bias = is_llama && fields.flag("mlp_bias");
  config.tied_head = fields.flag("tie_word_embeddings");
  read_rope(fields, config);
  return config;
}

}  // namespace

Config read_config(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "config.json";
  try {
    return config_from(Fields(read_json(path)));
  } catch (const std::exception& error) {
    throw std::runtime_error(fmt::format("{}: {}", path.string(), error.what()));
  }
}

void copy_companions(const std::filesystem::path& from, const std::filesystem::path& to) {
  Json config = read_json(from / "config.json");
  config.erase("torch_dtype");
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

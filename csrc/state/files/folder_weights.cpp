#include "state/files/folder_weights.h"

#include <algorithm>

#include "state/files/safetensors.h"

namespace fsdp::detail {
namespace {

constexpr std::string_view kIndexSuffix = ".safetensors.index.json";
constexpr std::string_view kPickledFile = "pytorch_model.bin";
constexpr std::string_view kPickledIndexFile = "pytorch_model.bin.index.json";
constexpr const char* kWeightsKey = "transformers_weights";
constexpr const char* kQuantizationKey = "quantization_config";

// With no index, only their names tell that "model-00002-of-00003.safetensors" is missing.
void require_series(const fs::path& folder, const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    if (!is_numbered_file(name)) {
      continue;
    }
    const int count = std::stoi(name.substr(name.rfind('-') + 1));
    for (int number = 1; number <= count; ++number) {
      if (!std::ranges::binary_search(names, numbered_file(number, count))) {
        fail<CheckpointError>("'{}' is missing", (folder / numbered_file(number, count)).string());
      }
    }
    return;
  }
}

[[noreturn]] void refuse_for_no_weights(const fs::path& folder,
                                        const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    const fs::path type = fs::path(name).extension();
    if (type == ".bin" && name.starts_with("pytorch_model-")) {
      fail<CheckpointError>("'{}' is missing", (folder / kPickledIndexFile).string());
    }
    if ((type == ".bin" && name != "training_args.bin") || type == ".pt" || type == ".pth") {
      fail<CheckpointError>(
          "'{}' holds no checkpoint, and no weights under a usual name. To load '{}', pass the "
          "path of that file.",
          folder.string(), name);
    }
    if (type == ".gguf" || type == ".h5" || type == ".msgpack" || type == ".onnx") {
      fail<CheckpointError>("'{}' holds only '{}'. Convert that to safetensors.", folder.string(),
                            name);
    }
  }
  fail<CheckpointError>(
      "'{}' holds no checkpoint and no safetensors files. For a folder of checkpoints, pass the "
      "one that latest_checkpoint finds in it.",
      folder.string());
}

std::vector<std::string> choose_among(const fs::path& folder,
                                      const std::vector<std::string>& names) {
  if (const std::optional<std::string> file = read_weights_config(folder).file) {
    if (!is_present(folder / *file)) {
      fail<CheckpointError>("'{}' is missing, which {} names as {}", (folder / *file).string(),
                            kConfigFile, kWeightsKey);
    }
    return {*file};
  }
  for (const std::string_view usual : {kSingleFile, kIndexFile, kPickledFile, kPickledIndexFile}) {
    if (std::ranges::binary_search(names, usual)) {
      return {std::string(usual)};
    }
  }
  for (const std::string_view suffix : {kIndexSuffix, kSafetensors}) {
    std::vector<std::string> found;
    std::ranges::copy_if(names, std::back_inserter(found), [&](const std::string& name) {
      return name.ends_with(suffix) && !name.starts_with('.');
    });
    if (!found.empty()) {
      require_series(folder, found);
      return found;
    }
  }
  refuse_for_no_weights(folder, names);
}

}  // namespace

std::string numbered_file(std::size_t number, std::size_t count) {
  return fmt::format("model-{:05}-of-{:05}{}", number, count, kSafetensors);
}

bool is_numbered_file(const std::string& name) {
  return std::ranges::equal(name, numbered_file(0, 0), [](char letter, char pattern) {
    return pattern == '0' ? letter >= '0' && letter <= '9' : letter == pattern;
  });
}

void check_file_name(const std::string& name) {
  const fs::path path(name);
  if (name.empty() || name.find('\0') != std::string::npos || path.is_absolute() ||
      std::ranges::any_of(path, [](const fs::path& part) { return part == ".."; })) {
    throw Malformed("the file '{}' is not inside the folder", name.c_str());
  }
}

WeightsConfig read_weights_config(const fs::path& folder) {
  const fs::path path = folder / kConfigFile;
  const std::string text = is_present(path) ? read_whole(path, kMaxHeaderBytes) : "";
  // Python writes `Infinity` into some configs, which is no JSON. So it is parsed only if need be.
  const auto mentions = [&](const char* key) { return text.find(key) != std::string::npos; };
  if (!mentions(kWeightsKey) && !mentions(kQuantizationKey)) {
    return {};
  }
  return interpreting(path, [&] {
    const Json json = parse_json(text);
    const auto has = [&](const char* key) { return json.contains(key) && !json.at(key).empty(); };
    WeightsConfig config{.file = std::nullopt, .is_quantized = has(kQuantizationKey)};
    if (has(kWeightsKey)) {
      check_file_name(config.file.emplace(json.at(kWeightsKey).get<std::string>()));
    }
    return config;
  });
}

std::vector<std::string> weights_in(const fs::path& folder) {
  const std::vector<std::string> names = names_in(folder);
  std::vector<std::string> weights = choose_among(folder, names);
  const auto is_adapter = [](const std::string& name) {
    return name.starts_with("adapter_model.");
  };
  if (std::ranges::binary_search(names, kAdapterConfigFile) &&
      std::ranges::none_of(weights, is_adapter)) {
    fail<CheckpointError>(
        "'{}' holds an adapter beside its model, which transformers would apply: see its {}. Merge "
        "the adapter with peft's merge_and_unload, and save that to another folder. For the model "
        "without it, pass the path of '{}'.",
        folder.string(), kAdapterConfigFile, weights.front());
  }
  return weights;
}

}  // namespace fsdp::detail

#include "state/checkpoint/pretrained_keys.h"

#include <algorithm>
#include <set>

#include "state/files/folder_weights.h"

namespace fsdp::detail {
namespace {

// With its dot. Empty if there is none.
std::string first_part(const std::string& key) {
  return key.substr(0, key.find('.') + 1);
}

bool is_stored_table(const std::string& key, const TensorType& type) {
  const auto is_named = [dotted = "." + key](std::initializer_list<std::string_view> endings) {
    return std::ranges::any_of(endings, [&](auto ending) { return dotted.ends_with(ending); });
  };
  const Sizes& sizes = type.sizes;
  const bool is_mask = sizes.size() == 4 && sizes == Sizes{1, 1, sizes[2], sizes[2]};
  return is_named({".rotary_emb.inv_freq", ".rotary_emb.cos_cached", ".rotary_emb.sin_cached",
                   ".position_ids", ".masked_bias", ".causal_mask"}) ||
         (is_mask && is_named({".bias"}));
}

fs::path folder_of(const fs::path& path) {
  return fs::is_directory(path) ? path : path.parent_path();
}

}  // namespace

Rename renaming_by_prefix(const ModelState& model, const Source& source) {
  std::set<std::string> own_keys;
  std::set<std::string> to_remove;
  for (const auto& [key, item] : model.keys) {
    if (source.types().contains(key)) {
      return {};
    }
    own_keys.insert(key);
    if (source.types().contains(key.substr(first_part(key).size()))) {
      to_remove.insert(first_part(key));
    }
  }
  std::set<std::string> to_add;
  for (const auto& [key, type] : source.types()) {
    if (own_keys.contains(key.substr(first_part(key).size()))) {
      to_add.insert(first_part(key));
    }
  }
  if (to_remove.size() + to_add.size() != 1) {
    return {};
  }
  if (!to_add.empty()) {
    return [prefix = *to_add.begin()](const std::string& key) { return prefix + key; };
  }
  return [prefix = *to_remove.begin()](const std::string& key) {
    return key.starts_with(prefix) ? key.substr(prefix.size()) : key;
  };
}

void forget_stored_tables(LoadReport& report, const Source& source) {
  std::erase_if(report.unexpected, [&](const std::string& key) {
    return is_stored_table(key, source.types().at(key));
  });
}

void refuse_if_quantized(const fs::path& path) {
  if (read_weights_config(folder_of(path)).is_quantized) {
    fail(
        "can't load '{}': its {} has a quantization_config, and quantized weights are not decoded. "
        "Take the model's folder of unquantized weights.",
        path.string(), kConfigFile);
  }
}

void require_loadable(const LoadReport& report, const Source& source, const fs::path& path,
                      bool strict) {
  // A weight that is read without the scale beside it has the right shape and the wrong values.
  const auto is_beside_a_loaded_weight = [&](const std::string& key) {
    const std::string weight = key.substr(0, key.rfind('.') + 1) + "weight";
    return source.types().contains(weight) &&
           !std::ranges::binary_search(report.unexpected, weight);
  };
  const bool refuses = strict && !(report.missing.empty() && report.unexpected.empty());
  if (refuses || std::ranges::any_of(report.unexpected, is_beside_a_loaded_weight)) {
    refuse_if_quantized(path);
  }
  if (!refuses) {
    return;
  }
  const bool is_adapter = fs::is_directory(path) && is_present(path / kAdapterConfigFile);
  fail("can't load '{}': the keys don't match.{} {}", path.string(), describe_mismatch(report),
       is_adapter ? "The folder holds only an adapter. Load its base model's, or a merged one."
                  : "Build the module as the folder's config describes it, or pass a rename that "
                    "gives each tensor the name that it has in the files.");
}

}  // namespace fsdp::detail

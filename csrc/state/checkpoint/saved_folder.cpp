#include "state/checkpoint/saved_folder.h"

#include <fmt/ranges.h>

namespace fsdp::detail {
namespace {

using KeyNames = std::map<std::string, std::string>;

// A checkpoint's is its manifest's checksum. For other files, it is their headers and samples.
std::string fingerprint_of(const Manifest& manifest) {
  std::string text = manifest.checksum;
  if (text.empty()) {
    for (const auto& [name, tensor] : manifest.catalog.tensors) {
      text += name + tensor.type.text();
    }
    for (const Catalog::Listing& file : manifest.catalog.files) {
      text += file.sample_checksum;
    }
  }
  return text;
}

KeyNames listed_names(const Manifest::Keys& objects, const char* kind, const std::string& name,
                      const std::string& prefix, const fs::path& path) {
  const auto found = objects.find(name);
  if (found == objects.end() && objects.empty()) {
    fail("'{}' holds no {}", path.string(), kind);
  }
  if (found == objects.end()) {
    std::vector<std::string> known;
    for (const auto& [other, keys] : objects) {
      known.push_back(other);
    }
    fail("'{}' holds no {} named '{}', but '{}'. Pass {}.", path.string(), kind, name,
         fmt::join(known, "', '"),
         by_language("the name in a TrainingState", "a dict with that name"));
  }
  KeyNames names;
  for (const std::string& key : found->second) {
    names[key] = prefix + key;
  }
  return names;
}

KeyNames names_under(const Catalog& catalog, const std::string& prefix) {
  KeyNames names;
  for (const auto& [name, tensor] : catalog.tensors) {
    if (name.starts_with(prefix)) {
      names[name.substr(prefix.size())] = name;
    }
  }
  return names;
}

}  // namespace

SavedFolder::SavedFolder(Session& session, const fs::path& path) : path_(path) {
  session.peers().together([&] { manifest_ = read_any(path, session.rank()); });
  const bool same = session.peers().agree_on(fingerprint_of(manifest_));
  session.peers().together([&] {
    if (!same) {
      fail<CheckpointError>("the ranks don't all find the same checkpoint as this one does in '{}'",
                            path.string());
    }
  });
}

std::unique_ptr<Source> SavedFolder::model(const std::string& name) {
  const std::string prefix = model_tensor_name(name, "");
  if (!is_foreign()) {
    return store_source(store_, listed_names(manifest_.models, "model", name, prefix, path_));
  }
  // Optimizer state that lies beside the weights is not unexpected.
  KeyNames names = names_under(manifest_.catalog, prefix);
  const KeyNames all = names;
  const std::string state = optimizer_tensor_name("", "");
  std::erase_if(names, [&](const KeyNames::value_type& entry) {
    const std::string& key = entry.first;
    const std::size_t dot = key.rfind('.');
    return key.starts_with(state) && dot >= state.size() &&
           all.contains(key.substr(state.size(), dot - state.size()));
  });
  return store_source(store_, std::move(names));
}

std::unique_ptr<Source> SavedFolder::optimizer(const std::string& name) {
  const std::string prefix = optimizer_tensor_name(name, "");
  KeyNames names = is_foreign()
                       ? names_under(manifest_.catalog, prefix)
                       : listed_names(manifest_.optimizers, "optimizer", name, prefix, path_);
  if (is_foreign() && names.empty()) {
    fail("'{}' holds no optimizer: no tensor's name begins with '{}'", path_.string(), prefix);
  }
  return store_source(store_, std::move(names));
}

}  // namespace fsdp::detail

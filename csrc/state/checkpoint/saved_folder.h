#pragma once

#include <memory>
#include <optional>
#include <string>

#include "state/files/manifest.h"
#include "state/session.h"
#include "state/source.h"

namespace fsdp::detail {

/// A checkpoint, or other safetensors files, as all ranks have opened them.
class SavedFolder {
 public:
  /// Throws on every rank unless they all see the same. Their paths may differ.
  SavedFolder(Session& session, const fs::path& path);

  [[nodiscard]] const Manifest& manifest() const { return manifest_; }
  [[nodiscard]] bool is_foreign() const { return manifest_.checksum.empty(); }
  [[nodiscard]] TensorStore& store() { return store_; }

  // These throw if a checkpoint has no object of that name. Foreign files have only tensors, so an
  // object's are those whose names begin as they would in a checkpoint.
  std::unique_ptr<Source> model(const std::string& name);
  std::unique_ptr<Source> optimizer(const std::string& name);

 private:
  fs::path path_;
  Manifest manifest_;
  TensorStore store_{manifest_.catalog};
};

}  // namespace fsdp::detail

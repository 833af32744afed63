#include "state/files/model_folder.h"

#include <set>

#include "state/files/folder_weights.h"
#include "state/files/manifest.h"

namespace fsdp::detail {
namespace {

bool is_weights_file(const std::string& name) {
  return name == kSingleFile || is_numbered_file(name);
}

// `model.safetensors` comes before an index, so it is never removed as one of the index's files.
std::vector<Catalog::Listing> files_in_index(const fs::path& path) {
  std::vector<Catalog::Listing> files;
  const Index index = read_index(path);
  for (const auto& [name, tensors] : index.tensors) {
    if (const auto known = index.header_checksums.find(name);
        known != index.header_checksums.end()) {
      files.push_back({.name = name, .seal = Seal{.header_checksum = known->second}});
    } else if (name != kSingleFile) {
      files.push_back({.name = name});
    }
  }
  return files;
}

constexpr FolderKind kModelFolder{.word = "model",
                                  .list_name = kIndexFile,
                                  .is_data_file = is_weights_file,
                                  .read_list = files_in_index};

}  // namespace

ModelFolderWriter::ModelFolderWriter(const fs::path& folder,
                                     const std::vector<SafetensorsWriter::Entry>& entries,
                                     std::int64_t max_file_bytes)
    : folder_(resolved(folder)), parts_(1) {
  if (is_checkpoint(folder)) {
    fail<CheckpointError>("can't save a model to '{}': it is a checkpoint. Name another folder.",
                          folder.string());
  }
  std::set<std::string_view> names;
  for (const SafetensorsWriter::Entry& entry : entries) {
    require_storable(entry.name, entry.type.dtype);
    if (!names.insert(entry.name).second) {
      fail("two tensors would be saved as '{}'. Rename one.", entry.name);
    }
    const std::int64_t bytes = entry.type.bytes();
    if (parts_.back().bytes_left > 0 && bytes > max_file_bytes - parts_.back().bytes_left) {
      parts_.emplace_back();
    }
    places_.emplace_back(parts_.size() - 1, parts_.back().entries.size());
    parts_.back().entries.push_back(entry);
    parts_.back().bytes_left += bytes;
    total_bytes_ += bytes;
  }
  for (std::size_t i = 0; i < parts_.size(); ++i) {
    parts_[i].name =
        parts_.size() == 1 ? std::string(kSingleFile) : numbered_file(i + 1, parts_.size());
  }
  const std::optional<std::string> named = read_weights_config(folder_).file;
  if (named && *named != (parts_.size() == 1 ? kSingleFile : kIndexFile)) {
    fail<CheckpointError>(
        "can't save a model to '{}': its {} names '{}' as the weights, so a load would pass ours "
        "over. Remove transformers_weights from it, or name another folder.",
        folder.string(), kConfigFile, *named);
  }
  staging_ = std::make_unique<Staging>(folder, kModelFolder, numbered_files());
}

std::vector<std::string> ModelFolderWriter::numbered_files() const {
  std::vector<std::string> names;
  for (const Part& part : parts_) {
    if (part.name != kSingleFile) {
      names.push_back(part.name);
    }
  }
  return names;
}

SafetensorsWriter& ModelFolderWriter::writer_of(Part& part) {
  if (!part.writer) {
    part.writer = std::make_unique<SafetensorsWriter>(staging_->path() / part.name, part.entries,
                                                      SafetensorsWriter::Kind::Plain);
  }
  return *part.writer;
}

void ModelFolderWriter::finish(Part& part) {
  if (!part.seal) {
    part.seal = writer_of(part).finish();
    part.writer.reset();
  }
}

void ModelFolderWriter::append(std::size_t entry, const at::Tensor& rows) {
  if (rows.numel() == 0) {
    return;
  }
  const auto [number, index] = places_[entry];
  Part& part = parts_[number];
  writer_of(part).append(index, rows);
  part.bytes_left -= rows.size(0) * part.entries[index].type.row_bytes();
  if (part.bytes_left == 0) {
    finish(part);
  }
}

void ModelFolderWriter::commit() {
  for (Part& part : parts_) {
    finish(part);
  }
  if (parts_.size() == 1) {
    staging_->commit_alone(parts_.front().name);
    return;
  }
  staging_->commit(numbered_files(), [&](const fs::path& path, const std::string& prefix) {
    Json files = Json::object();
    Json checksums = Json::object();
    for (const Part& part : parts_) {
      checksums[prefix + part.name] = part.seal.value_or(Seal()).header_checksum;
      for (const SafetensorsWriter::Entry& entry : part.entries) {
        files[entry.name] = prefix + part.name;
      }
    }
    const Json index{{"metadata", {{"total_size", total_bytes_}, {kHeaderChecksumsKey, checksums}}},
                     {"weight_map", files}};
    write_whole(path, index.dump(2) + "\n");
  });
  remove_file(folder_ / kSingleFile);  // Readers have taken it before the index.
  File::open_folder(folder_).sync();
}

}  // namespace fsdp::detail

#include "state/files/model_folder.h"

#include <set>

#include "state/files/manifest.h"

namespace fsdp::detail {
namespace {

bool is_weights_file(const std::string& name) {
  return name == kSingleFile || name == kIndexFile || is_numbered_file(name);
}

fs::path unless_checkpoint(const fs::path& folder) {
  if (is_checkpoint(folder)) {
    fail<CheckpointError>("can't save a model to '{}': it is a checkpoint. Name another folder.",
                          folder.string());
  }
  return folder;
}

}  // namespace

ModelFolderWriter::ModelFolderWriter(const fs::path& folder,
                                     const std::vector<SafetensorsWriter::Entry>& entries,
                                     std::int64_t max_file_bytes)
    : staging_(unless_checkpoint(folder), {.word = "model", .is_ours = is_weights_file}),
      parts_(1) {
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
}

SafetensorsWriter& ModelFolderWriter::writer_of(Part& part) {
  if (!part.writer) {
    part.writer = std::make_unique<SafetensorsWriter>(staging_.path() / part.name, part.entries,
                                                      SafetensorsWriter::Kind::Plain);
  }
  return *part.writer;
}

void ModelFolderWriter::finish(Part& part) {
  if (!std::exchange(part.finished, true)) {
    writer_of(part).finish();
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
  Json files = Json::object();
  for (Part& part : parts_) {
    finish(part);
    for (const SafetensorsWriter::Entry& entry : part.entries) {
      files[entry.name] = part.name;
    }
  }
  if (parts_.size() > 1) {
    const Json index{{"metadata", {{"total_size", total_bytes_}}}, {"weight_map", files}};
    write_whole(staging_.path() / kIndexFile, index.dump(2) + "\n");
  }
  staging_.commit();
}

}  // namespace fsdp::detail

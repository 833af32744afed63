#pragma once

// The file that makes a folder of pieces a checkpoint. docs/checkpoint-format.md describes it.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "state/files/leftovers.h"

namespace fsdp::detail {

inline constexpr std::int64_t kFormatVersion = 2;
inline constexpr std::string_view kManifestFile = "manifest.json";
inline constexpr std::int64_t kMaxManifestBytes = 1'000'000'000;

struct Manifest {
  /// For each object's name, the keys of its tensors.
  using Keys = std::map<std::string, std::vector<std::string>>;

  Catalog catalog;
  std::optional<std::int64_t> step{};
  /// Its place in the order of saving, among the checkpoints beside it. 0 in format version 1.
  std::int64_t sequence = 0;
  std::int64_t saved_at = 0;  ///< Microseconds since 1970.
  Keys models{};
  Keys optimizers{};

  /// What only a load makes sense of: optimizers' outlines, values and generators.
  Json details = Json::object();

  /// Of the file that it was read from, whose path this is.
  std::string checksum{};
  std::int64_t version = 0;
  [[nodiscard]] fs::path path() const { return catalog.folder / kManifestFile; }
};

// From an object's name and a key to the name of the tensor in the files.
std::string model_tensor_name(const std::string& model, const std::string& key);
std::string optimizer_tensor_name(const std::string& optimizer, const std::string& key);
/// For one that a single rank has, such as its generator's state.
std::string own_tensor_name(int rank, const std::string& key);

/// Its own `values` and `tensors`. Ranks in a row that have the same share an entry. Throws
/// Malformed.
const Json& details_of_rank(const Manifest& manifest, int rank);
void add_details_of_next_rank(Manifest& manifest, Json details);

std::string piece_file_name(int rank);

/// Whether it has a piece's name, which the user's own file may have too.
bool is_piece_file(const std::string& name);

/// Its first bytes, with its checksum. Empty unless it is ours: other programs have files of that
/// name too.
std::string beginning_of_manifest(const fs::path& folder);

/// Whether the folder holds a manifest or a piece that we wrote, perhaps a damaged one.
bool is_checkpoint(const fs::path& folder);

/// Its catalog leaves out the ranks' own tensors.
Manifest read_manifest(const fs::path& folder);

/// The files that the manifest at that path lists.
std::vector<Catalog::Listing> read_listings(const fs::path& path);

/// From the first bytes of the folder's manifest, unchecked. 0 if they show none.
std::int64_t sequence_of(const fs::path& folder);

/// The prefix goes before the name of each file.
std::string text_of_manifest(const Manifest& manifest, const std::string& prefix = {});

inline constexpr FolderKind kCheckpointFolder{.word = "checkpoint",
                                              .list_name = kManifestFile,
                                              .is_data_file = is_piece_file,
                                              .read_list = read_listings};

/// A checkpoint's manifest. For other safetensors files, one with no checksum that has their
/// catalog, and all their tensors as the model "". Given a rank, it lists the own tensors of only
/// that rank and rank 0.
Manifest read_any(const fs::path& path, std::optional<int> rank = std::nullopt);

}  // namespace fsdp::detail

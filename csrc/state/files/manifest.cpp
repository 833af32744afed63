#include "state/files/manifest.h"

#include <algorithm>
#include <charconv>
#include <functional>

#include "state/files/checksum.h"

namespace fsdp::detail {
namespace {

constexpr std::string_view kFormatName = "libfsdp";
constexpr std::string_view kPiecePrefix = "rank-";

// The text begins with this and the checksum of all that follows.
constexpr std::string_view kOpening = R"({"libfsdp_checksum":")";
constexpr std::size_t kCheckedFrom = kOpening.size() + kChecksumDigits;

// Then come this and the sequence number, which each save reads from every manifest beside it.
constexpr std::string_view kSequenceOpening = R"(","sequence":)";
constexpr std::size_t kMaxSequenceDigits = 18;  // So that one can be added.

// For a manifest that matches its checksum. It has four for each piece of each tensor.
constexpr std::int64_t kMaxManifestValues = 100'000'000;

using NameOf = std::string (*)(const std::string&, const std::string&);

bool matches_checksum(std::string_view text) {
  return text.starts_with(kOpening) && text.size() >= kCheckedFrom &&
         text.substr(kOpening.size(), kChecksumDigits) == checksum_of(text.substr(kCheckedFrom));
}

void check_envelope(const fs::path& path, const Json& json, bool is_intact) {
  if (!json.contains("format") || json.at("format") != kFormatName) {
    throw Malformed("it is not a libfsdp manifest");
  }
  // First, since a later version may checksum differently.
  if (const std::int64_t version = count_in(json.at("version")); version > kFormatVersion) {
    fail<CheckpointError>(
        "'{}' has format version {}, and this libfsdp reads up to version {}. Upgrade libfsdp.",
        path.string(), version, kFormatVersion);
  }
  if (!is_intact) {
    fail<CheckpointError>("'{}' is corrupt or was edited: it doesn't match its checksum",
                          path.string());
  }
}

// A file, and then a start and a length for each dimension up to the last that is cut.
Json json_of_box(const Piece& piece, const TensorType& whole) {
  Json entry{piece.file, piece.rows().first, piece.rows().count};
  for (auto dim = 1;
       dim < std::ssize(whole.sizes) &&
       !std::equal(piece.sizes.begin() + dim, piece.sizes.end(), whole.sizes.begin() + dim);
       ++dim) {
    entry.insert(entry.end(), {piece.origin[dim], piece.sizes[dim]});
  }
  return entry;
}

Json json_of_piece(const Piece& piece, const TensorType& whole) {
  Json box = json_of_box(piece, whole);
  if (piece.parts == 1) {
    return box;
  }
  return {{"box", box}, {"parts", piece.parts}, {"dim", piece.dim}, {"file_step", piece.file_step}};
}

Piece box_in(const Json& entry, const TensorType& whole, const Catalog& catalog) {
  const Sizes numbers = counts_in(entry);
  const Sizes limits = whole.sizes_of_rows(whole.rows().count);
  const std::size_t depth = numbers.size() / 2;
  bool fits = numbers.size() % 2 == 1 && depth >= 1 && depth <= limits.size() &&
              numbers[0] < std::ssize(catalog.files);
  for (std::size_t dim = 0; fits && dim < depth; ++dim) {
    fits = numbers[(2 * dim) + 2] <= limits[dim] - numbers[(2 * dim) + 1];
  }
  if (!fits) {
    throw Malformed("the piece {} is out of range", entry.dump());
  }
  Piece piece = Piece::of_rows(numbers[0], whole, {numbers[1], numbers[2]});
  for (std::size_t dim = 1; dim < depth; ++dim) {
    piece.origin[dim] = numbers[(2 * dim) + 1];
    piece.sizes[dim] = numbers[(2 * dim) + 2];
  }
  return piece;
}

Piece piece_in(const Json& entry, const TensorType& whole, const Catalog& catalog) {
  if (!entry.is_object()) {
    return box_in(entry, whole, catalog);
  }
  Piece run = box_in(entry.at("box"), whole, catalog);
  run.parts = count_in(entry.at("parts"));
  run.dim = count_in(entry.at("dim"));
  run.file_step = count_in(entry.at("file_step"));
  const auto later_files = static_cast<std::int64_t>(catalog.files.size() - 1 - run.file);
  if (run.parts < 2 || run.file_step < 1 || run.parts - 1 > later_files / run.file_step ||
      run.dim >= run.sizes.size() || run.sizes[run.dim] % run.parts != 0) {
    throw Malformed("the piece {} is out of range", entry.dump());
  }
  return run;
}

// Calls the function with each entry of `details.ranks`, and the ranks that it stands for.
void for_each_run_of_ranks(const Manifest& manifest,
                           const std::function<void(const Json&, RowRange)>& visit) {
  std::int64_t first = 0;
  for (const Json& entry : list_in(manifest.details.at("ranks"))) {
    const std::int64_t count = count_in(entry.value("count", Json(1)));
    if (count > std::ssize(manifest.catalog.files) - first) {
      throw Malformed("it has more ranks than files");
    }
    visit(entry, {std::exchange(first, first + count), count});
  }
}

void list_own_tensors(Manifest& manifest, RowRange wanted) {
  for_each_run_of_ranks(manifest, [&](const Json& entry, RowRange ranks) {
    const Json tensors = entry.value("tensors", Json::object());
    ranks = ranks.intersect(wanted);
    for (const auto& [key, json] : object_in(tensors)) {
      Catalog::Tensor tensor{.type = type_in(json), .pieces = {}};
      check_magnitude(tensor.type);
      for (std::int64_t rank = ranks.first; rank < ranks.end(); ++rank) {
        tensor.pieces = {Piece::of_rows(rank, tensor.type, tensor.type.rows())};
        manifest.catalog.tensors[own_tensor_name(static_cast<int>(rank), key)] = tensor;
      }
    }
  });
}

Catalog::Tensor catalogued_in(const Json& json, const Catalog& catalog) {
  Catalog::Tensor tensor{.type = type_in(json), .pieces = {}};
  for (const Json& entry : list_in(json.at("pieces"))) {
    tensor.pieces.push_back(piece_in(entry, tensor.type, catalog));
  }
  check_tiling(catalog, tensor);
  return tensor;
}

Manifest::Keys keys_in(const Json& json, const Catalog& catalog, NameOf name_of) {
  auto objects = json.get<Manifest::Keys>();
  for (const auto& [object, keys] : objects) {
    for (const std::string& key : keys) {
      if (!catalog.tensors.contains(name_of(object, key))) {
        throw Malformed("tensor '{}' is not among its tensors", name_of(object, key));
      }
    }
  }
  return objects;
}

void parse_manifest(const fs::path& path, const std::string& text, Manifest& manifest) {
  const bool is_intact = matches_checksum(text);
  Json json = parse_json(text, is_intact ? kMaxManifestValues : kMaxJsonValues);
  check_envelope(path, json, is_intact);
  manifest.version = count_in(json.at("version"));
  manifest.sequence = manifest.version > 1 ? count_in(json.at("sequence")) : 0;
  manifest.checksum = text.substr(kOpening.size(), kChecksumDigits);
  Catalog& catalog = manifest.catalog;
  for (const Json& file : list_in(json.at("files"))) {
    catalog.files.push_back(
        {.name = file.at("name").get<std::string>(),
         .seal = Seal{.bytes = count_in(file.at("bytes")),
                      .header_checksum = file.at("header_checksum").get<std::string>()}});
    check_file_name(catalog.files.back().name);
  }
  for (const auto& entry : object_in(json.at("tensors"))) {
    catalog.tensors[entry.first] =
        concerning("tensor", entry.first, [&] { return catalogued_in(entry.second, catalog); });
  }
  if (!json.at("step").is_null()) {
    manifest.step = integer_in(json.at("step"));
  }
  manifest.saved_at = integer_in(json.at("saved_at"));
  manifest.models = keys_in(json.at("models"), catalog, model_tensor_name);
  manifest.optimizers = keys_in(json.at("optimizers"), catalog, optimizer_tensor_name);
  manifest.details = std::move(json.at("details"));
}

Manifest read_manifest_file(const fs::path& path) {
  Manifest manifest{.catalog = {.folder = path.parent_path(), .files = {}, .tensors = {}}};
  const std::string text = read_whole(path, kMaxManifestBytes);
  interpreting(path, [&] { parse_manifest(path, text, manifest); });
  return manifest;
}

// Only ours have checksums.
bool is_our_piece(const fs::path& path) {
  try {
    return is_piece_file(path.filename()) &&
           std::ranges::any_of(read_header(File::open(path)).tensors,
                               [](const auto& entry) { return !entry.second.checksums.empty(); });
  } catch (const CheckpointError&) {
    return false;
  }
}

}  // namespace

std::string model_tensor_name(const std::string& model, const std::string& key) {
  return model.empty() ? key : model + "." + key;
}

std::string optimizer_tensor_name(const std::string& optimizer, const std::string& key) {
  return model_tensor_name(optimizer, "state." + key);
}

std::string own_tensor_name(int rank, const std::string& key) {
  return fmt::format("libfsdp.rank{}.{}", rank, key);
}

const Json& details_of_rank(const Manifest& manifest, int rank) {
  const Json* found = nullptr;
  for_each_run_of_ranks(manifest, [&](const Json& entry, RowRange ranks) {
    found = rank >= ranks.first && rank < ranks.end() ? &entry : found;
  });
  if (found == nullptr) {
    throw Malformed("it says nothing of rank {}", rank);
  }
  return *found;
}

void add_details_of_next_rank(Manifest& manifest, Json details) {
  Json& ranks = manifest.details["ranks"];
  details["count"] = ranks.empty() ? Json(1) : ranks.back().at("count");
  if (!ranks.empty() && ranks.back() == details) {
    ranks.back()["count"] = count_in(details.at("count")) + 1;
  } else {
    details["count"] = 1;
    ranks.push_back(std::move(details));
  }
}

std::string piece_file_name(int rank) {
  return fmt::format("{}{:05}{}", kPiecePrefix, rank, kSafetensors);
}

bool is_piece_file(const std::string& name) {
  return name.starts_with(kPiecePrefix) && name.ends_with(kSafetensors) &&
         name.find_first_not_of("0123456789", kPiecePrefix.size()) ==
             name.size() - kSafetensors.size();
}

std::string beginning_of_manifest(const fs::path& folder) {
  constexpr auto kBytes =
      static_cast<std::int64_t>(kCheckedFrom + kSequenceOpening.size() + kMaxSequenceDigits);
  if (std::error_code absent; !fs::is_regular_file(folder / kManifestFile, absent)) {
    return {};
  }
  const File file = File::open(folder / kManifestFile);
  const std::string text = file.read_text(0, std::min(file.size(), kBytes));
  return text.starts_with(kOpening) ? text : "";
}

bool is_checkpoint(const fs::path& folder) {
  std::error_code unreadable;
  if (const fs::file_status status = fs::status(folder, unreadable); !fs::is_directory(status)) {
    if (unreadable && status.type() != fs::file_type::not_found) {
      fail_to("look at", folder, unreadable.value());
    }
    return false;
  }
  return !beginning_of_manifest(folder).empty() ||
         std::ranges::any_of(names_in(folder),
                             [&](const std::string& name) { return is_our_piece(folder / name); });
}

Manifest read_manifest(const fs::path& folder) {
  return read_manifest_file(folder / kManifestFile);
}

std::vector<Catalog::Listing> read_listings(const fs::path& path) {
  return read_manifest_file(path).catalog.files;
}

std::int64_t sequence_of(const fs::path& folder) {
  std::string text;
  try {
    text = beginning_of_manifest(folder);
  } catch (const CheckpointError&) {
    if (may_read(folder / kManifestFile)) {
      throw;
    }
    return 0;  // Nor will it be taken for the latest, or pruned.
  }
  std::int64_t sequence = 0;
  if (text.erase(0, kCheckedFrom).starts_with(kSequenceOpening)) {
    std::from_chars(text.data() + kSequenceOpening.size(), text.data() + text.size(), sequence);
  }
  return sequence;
}

std::string text_of_manifest(const Manifest& manifest, const std::string& prefix) {
  Json json{{"format", kFormatName},
            {"version", kFormatVersion},
            {"step", manifest.step ? Json(*manifest.step) : Json()},
            {"saved_at", manifest.saved_at},
            {"files", Json::array()},
            {"tensors", Json::object()},
            {"models", manifest.models},
            {"optimizers", manifest.optimizers},
            {"details", manifest.details}};
  for (const Catalog::Listing& file : manifest.catalog.files) {
    const Seal known = file.seal.value_or(Seal());
    json["files"].push_back({{"name", prefix + file.name},
                             {"bytes", known.bytes},
                             {"header_checksum", known.header_checksum}});
  }
  for (const auto& [name, tensor] : manifest.catalog.tensors) {
    Json& pieces = (json["tensors"][name] = json_of(tensor.type))["pieces"] = Json::array();
    for (const Piece& piece : tensor.pieces) {
      pieces.push_back(json_of_piece(piece, tensor.type));
    }
  }
  const std::string rest =
      fmt::format("{}{},{}\n", kSequenceOpening, manifest.sequence, json.dump().substr(1));
  if (std::cmp_greater(kCheckedFrom + rest.size(), kMaxManifestBytes)) {
    fail<CheckpointError>("the manifest would have {} bytes; the limit is {}", rest.size(),
                          kMaxManifestBytes);
  }
  std::string text = fmt::format("{}{}{}", kOpening, checksum_of(rest), rest);
  interpreting(kManifestFile, [&] { check_json_limits(text, kMaxManifestValues); });
  return text;
}

Manifest read_any(const fs::path& path, std::optional<int> rank) {
  if (is_checkpoint(path)) {
    Manifest manifest = read_manifest(path);
    interpreting(manifest.path(), [&] {
      list_own_tensors(manifest, {0, rank ? 1 : std::ssize(manifest.catalog.files)});
      list_own_tensors(manifest, {rank.value_or(0), 1});
    });
    return manifest;
  }
  if (is_our_piece(path) || path.filename() == kManifestFile) {
    fail<CheckpointError>("'{}' is only a part of a checkpoint. Pass its folder.", path.string());
  }
  Manifest manifest{.catalog = read_foreign_catalog(path)};
  std::vector<std::string>& keys = manifest.models[""];
  for (const auto& [name, tensor] : manifest.catalog.tensors) {
    keys.push_back(name);
  }
  return manifest;
}

}  // namespace fsdp::detail

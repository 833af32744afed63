#include "state/files/catalog.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <ranges>

#include "state/files/checksum.h"
#include "state/files/pickled_file.h"

namespace fsdp::detail {
namespace {

bool overlap(const Piece& a, const Piece& b) {
  for (std::size_t dim = 0; dim < a.sizes.size(); ++dim) {
    if (RowRange{a.origin[dim], a.sizes[dim]}.intersect({b.origin[dim], b.sizes[dim]}).count == 0) {
      return false;
    }
  }
  return true;
}

// Returns false unless the part is the run's next.
bool extend(Piece& run, const Piece& next) {
  const Piece last = run.part(run.parts - 1);
  const auto dim = static_cast<std::size_t>(std::ranges::mismatch(last.origin, next.origin).in1 -
                                            last.origin.begin());
  const auto step = static_cast<std::int64_t>(next.file - last.file);
  if (dim == last.origin.size() || last.sizes != next.sizes || next.file <= last.file ||
      (run.parts > 1 && (dim != run.dim || step != run.file_step))) {
    return false;
  }
  Sizes expected = last.origin;
  expected[dim] += last.sizes[dim];
  if (next.origin != expected) {
    return false;
  }
  run.sizes[dim] += next.sizes[dim];
  ++run.parts;
  run.file_step = step;
  run.dim = dim;
  return true;
}

// Nothing states the whole's shape, so it is as large as its pieces reach.
void add_piece(Catalog& catalog, const std::string& name, const StoredTensor& stored) {
  const std::size_t file = catalog.files.size() - 1;
  const auto [entry, first] = catalog.tensors.try_emplace(name, Catalog::Tensor{stored.type, {}});
  TensorType& whole = entry->second.type;
  if (whole.dtype != stored.type.dtype || whole.sizes.size() != stored.type.sizes.size()) {
    fail<CheckpointError>("tensor '{}' is {} in '{}', but {} in '{}'", name, stored.type.text(),
                          catalog.path_of(file).string(), whole.text(),
                          catalog.path_of(entry->second.pieces.front().file).string());
  }
  for (std::size_t dim = 0; dim < whole.sizes.size(); ++dim) {
    whole.sizes[dim] = std::max(whole.sizes[dim], stored.origin[dim] + stored.type.sizes[dim]);
  }
  entry->second.pieces.push_back({file, stored.origin, stored.type.sizes});
}

Header add_file(Catalog& catalog, const std::string& name) {
  constexpr std::int64_t kSamples = 16;
  constexpr std::int64_t kSampleBytes = 256;
  const File file = File::open(catalog.folder / name);
  Header header = read_any_header(file);
  const std::int64_t size = header.seal.bytes;
  std::string samples;
  for (std::int64_t i = 0; i < kSamples; ++i) {
    const std::int64_t end = size - (size / kSamples * i);
    samples += file.read_text(end - std::min(end, kSampleBytes), std::min(end, kSampleBytes));
  }
  catalog.files.push_back(
      {.name = name, .identity = file.identity(), .sample_checksum = checksum_of(samples)});
  return header;
}

void add_whole_file(Catalog& catalog, const std::string& file) {
  for (const auto& [name, stored] : add_file(catalog, file).tensors) {
    add_piece(catalog, name, stored);
  }
}

void add_index(Catalog& catalog, const std::string& index) {
  for (const auto& [file, names] : read_index(catalog.folder / index).tensors) {
    if (!is_present(catalog.folder / file)) {
      fail<CheckpointError>("'{}' is missing. The index says that it holds tensor '{}'.",
                            (catalog.folder / file).string(), names.front());
    }
    const Header header = add_file(catalog, file);
    for (const std::string& name : names) {
      if (!header.tensors.contains(name)) {
        fail<CheckpointError>("'{}' lacks tensor '{}', which the index says that it holds",
                              (catalog.folder / file).string(), name);
      }
      add_piece(catalog, name, header.tensors.at(name));
    }
  }
}

}  // namespace

Piece Piece::of_rows(std::size_t file, const TensorType& whole, RowRange rows) {
  Piece piece{.file = file, .origin = Sizes(whole.sizes.size()), .sizes = whole.sizes};
  if (!whole.sizes.empty()) {
    piece.origin[0] = rows.first;
    piece.sizes[0] = rows.count;
  }
  return piece;
}

Piece Piece::part(std::int64_t number) const {
  Piece one{.file = file + (number * file_step), .origin = origin, .sizes = sizes};
  if (parts > 1) {
    one.sizes[dim] /= parts;
    one.origin[dim] += number * one.sizes[dim];
  }
  return one;
}

std::vector<Piece> Catalog::Tensor::parts_with(RowRange rows) const {
  std::vector<Piece> found;
  for (const Piece& piece : pieces) {
    const RowRange common = piece.rows().intersect(rows);
    if (common.count == 0 || c10::multiply_integers(piece.sizes) == 0) {
      continue;
    }
    const std::int64_t each = piece.part(0).rows().count;
    const std::int64_t first = (common.first - piece.rows().first) / each;
    const std::int64_t last =
        piece.dim == 0 ? (common.end() - 1 - piece.rows().first) / each : piece.parts - 1;
    for (std::int64_t number = first; number <= last; ++number) {
      found.push_back(piece.part(number));
    }
  }
  return found;
}

std::vector<Piece> as_runs(std::vector<Piece> parts) {
  std::ranges::sort(parts, [](const Piece& a, const Piece& b) {
    return std::ranges::lexicographical_compare(std::views::reverse(a.origin),
                                                std::views::reverse(b.origin));
  });
  std::vector<Piece> runs;
  for (Piece& part : parts) {
    if (runs.empty() || !extend(runs.back(), part)) {
      runs.push_back(std::move(part));
    }
  }
  return runs;
}

void check_tiling(const Catalog& catalog, Catalog::Tensor& tensor) {
  check_magnitude(tensor.type);
  std::vector<Piece>& pieces = tensor.pieces;
  std::ranges::stable_sort(pieces, {}, [](const Piece& piece) { return piece.rows().first; });
  const std::int64_t elements = c10::multiply_integers(tensor.type.sizes);
  std::int64_t held = 0;
  for (auto piece = pieces.begin(); piece != pieces.end(); ++piece) {
    for (auto later = piece + 1; later != pieces.end() && later->rows().first < piece->rows().end();
         ++later) {
      if (overlap(*piece, *later)) {
        throw Malformed("both '{}' and '{}' hold its row {}", catalog.files[piece->file].name,
                        catalog.files[later->file].name, later->rows().first);
      }
    }
    held += c10::multiply_integers(piece->sizes);
  }
  if (held != elements) {
    throw Malformed("a piece is missing: the files hold {} of its {} elements", held, elements);
  }
}

std::optional<fs::path> first_incomplete(const fs::path& folder,
                                         const std::vector<Catalog::Listing>& files) {
  for (const Catalog::Listing& file : files) {
    std::error_code absent;
    if (file.seal &&
        std::cmp_not_equal(fs::file_size(folder / file.name, absent), file.seal->bytes)) {
      return folder / file.name;
    }
  }
  return std::nullopt;
}

Index read_index(const fs::path& path) {
  Index index;
  interpreting(path, [&] {
    const Json json = parse_json(read_whole(path, kMaxHeaderBytes));
    for (const auto& entry : object_in(json.at("weight_map"))) {
      concerning("tensor", entry.first, [&] {
        const auto file = entry.second.get<std::string>();
        check_file_name(file);
        index.tensors[file].push_back(entry.first);
      });
    }
    if (const Json metadata = json.value("metadata", Json());
        metadata.contains(kHeaderChecksumsKey)) {
      metadata.at(kHeaderChecksumsKey).get_to(index.header_checksums);
    }
  });
  return index;
}

Catalog read_foreign_catalog(const fs::path& path) {
  if (path.empty()) {
    fail<CheckpointError>("the folder's path is empty");
  }
  std::error_code error;
  const bool is_folder = fs::is_directory(path, error);
  if (error) {
    fail_to("open", path, error.value());
  }
  Catalog catalog{.folder = is_folder ? path : path.parent_path(), .files = {}, .tensors = {}};
  for (const std::string& name :
       is_folder ? weights_in(path) : std::vector<std::string>{path.filename()}) {
    name.ends_with(".json") ? add_index(catalog, name) : add_whole_file(catalog, name);
  }
  for (auto& entry : catalog.tensors) {
    try {
      concerning("tensor", entry.first, [&] { check_tiling(catalog, entry.second); });
    } catch (const Malformed& fault) {
      fail<CheckpointError>("in '{}', {}", path.string(), fault.what());
    }
  }
  return catalog;
}

}  // namespace fsdp::detail

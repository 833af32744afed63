#include "state/files/manifest.h"

#include <random>

#include "support/saved.h"

namespace fsdp::test {
namespace {

using detail::Piece;

// Blocks of 3 x 2, the last row of them shorter, in files that are numbered by rows or by columns.
std::vector<Piece> grid_of_parts(std::int64_t rows, std::int64_t columns, bool by_rows) {
  std::vector<Piece> parts;
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t column = 0; column < columns; ++column) {
      const std::int64_t file = by_rows ? (row * columns) + column : (column * rows) + row;
      parts.push_back(
          {static_cast<std::size_t>(file), {3 * row, 2 * column}, {row + 1 < rows ? 3 : 1, 2}});
    }
  }
  return parts;
}

TEST_CASE("runs of pieces give back the parts that have any rows", "[state][manifest]") {
  std::mt19937 random(1);  // NOLINT(cert-msc*, bugprone-random-generator-seed): it must repeat.
  const auto below = [&](std::int64_t end) { return static_cast<std::int64_t>(random() % end); };
  const auto as_set = [](const std::vector<Piece>& pieces) {
    std::multiset<std::tuple<std::size_t, detail::Sizes, detail::Sizes>> set;
    for (const Piece& piece : pieces) {
      set.emplace(piece.file, piece.origin, piece.sizes);
    }
    return set;
  };
  for (int round = 0; round < 200; ++round) {
    const std::int64_t rows = 1 + below(9);
    const std::int64_t columns = 1 + below(4);
    std::vector<Piece> parts = grid_of_parts(rows, columns, round % 2 == 0);
    const detail::Catalog::Tensor tensor{{at::kFloat, {(3 * rows) - 2, 2 * columns}},
                                         detail::as_runs(parts)};
    REQUIRE(std::ssize(tensor.pieces) <= 2 * columns);
    const detail::RowRange wanted{below(3 * rows), below(8)};
    std::erase_if(parts, [&](const Piece& p) { return p.rows().intersect(wanted).count == 0; });
    REQUIRE(as_set(tensor.parts_with(wanted)) == as_set(parts));
  }
}

TEST_CASE("a manifest says once what all ranks have alike", "[state][manifest]") {
  const SharedFolder folder;
  nn::Linear model(nn::LinearOptions(4, std::int64_t{4} * ranks()).bias(false));
  shard(model);
  save_checkpoint(folder / "saved", model);
  const detail::Manifest manifest = detail::read_any(folder / "saved", rank());
  REQUIRE(manifest.catalog.tensors.at("weight").pieces.size() == 1);
  REQUIRE(manifest.details.at("ranks").size() == 1);
  const auto own = [](int rank) { return detail::own_tensor_name(rank, "generators.cpu"); };
  REQUIRE(manifest.catalog.tensors.contains(own(rank())));
  REQUIRE(manifest.catalog.tensors.contains(own(ranks() - 1)) == (rank() == ranks() - 1));
  REQUIRE(detail::read_any(folder / "saved").catalog.tensors.contains(own(ranks() - 1)));
  if (ranks() > 1) {
    on_rank_0([&] {
      const fs::path path = folder / "saved" / "manifest.json";
      write_file(path, resealed(replaced(read_file(path), R"("file_step":1)", R"("file_step":2)")));
    });
    require_file_error([&] { load_checkpoint(folder / "saved", model); }, {"is out of range"});
  }
}

}  // namespace
}  // namespace fsdp::test

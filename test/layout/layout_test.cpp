#include "layout/layout.h"

#include <algorithm>
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <random>

namespace fsdp::detail {
namespace {

std::vector<Extent> random_extents(std::mt19937& random) {
  constexpr std::array<std::int64_t, 5> kElementBytes{1, 2, 4, 8, 16};
  const auto size = [&]() -> std::int64_t {
    const std::array<std::uint64_t, 5> choices{random() % 3, random() % 50, random() % 5000,
                                               1U << (random() % 13), 768};
    return static_cast<std::int64_t>(choices.at(random() % choices.size()));
  };
  const auto dtypes = 1 + (random() % kElementBytes.size());
  std::vector<Extent> extents(random() % 14);
  for (Extent& extent : extents) {
    extent.dtype = static_cast<int>(random() % dtypes);
    extent.rows = size();
    extent.row_bytes = size() * kElementBytes.at(extent.dtype);
  }
  return extents;
}

// The ranks' rows follow one another, and an all-gather of the pieces puts each where the full
// parameter has it.
bool rows_line_up(const Layout& layout, const Extent& extent, std::size_t index) {
  std::int64_t next = 0;
  for (int rank = 0; rank < layout.ranks(); ++rank) {
    const Rows rows = layout.rows(index, rank);
    if (rows.first != next || rows.count < 0 || rows.shard_offset % kAlignment != 0) {
      return false;
    }
    next += rows.count;
    const std::int64_t bytes = rows.count * extent.row_bytes;
    const auto holds_them = [&](const Segment& segment) {
      const std::int64_t within = rows.shard_offset - segment.shard_offset;
      return segment.dtype == extent.dtype && within >= 0 &&
             within + bytes <= segment.piece_bytes &&
             segment.full_offset + (rank * segment.piece_bytes) + within ==
                 layout.full_offset(index) + (rows.first * extent.row_bytes);
    };
    if (bytes > 0 && std::ranges::none_of(layout.segments(), holds_them)) {
      return false;
    }
  }
  return next == extent.rows;
}

TEST_CASE("chunks give each rank the rows that torch.chunk would") {
  const int seed = GENERATE(range(0, 200));
  std::mt19937 random(seed);
  const int ranks = static_cast<int>(1 + (random() % (seed % 2 == 0 ? 8 : 300)));
  const std::vector<Extent> extents = random_extents(random);
  CAPTURE(seed, ranks);
  const Layout layout(extents, ranks, Cuts::Chunks);
  std::int64_t bytes = 0;
  for (std::size_t index = 0; index < extents.size(); ++index) {
    REQUIRE(rows_line_up(layout, extents[index], index));
    REQUIRE(layout.full_offset(index) % kAlignment == 0);
    const std::int64_t rows = extents[index].rows;
    const std::int64_t chunk = (rows + ranks - 1) / ranks;
    for (int rank = 0; rank < ranks; ++rank) {
      REQUIRE(layout.rows(index, rank).first == std::min(rank * chunk, rows));
    }
    bytes += extents[index].bytes();
  }
  REQUIRE(bytes + layout.padding_bytes() == layout.full_bytes());
}

TEST_CASE("any parameters on any number of ranks") {
  const int seed = GENERATE(range(0, 400));
  std::mt19937 random(seed);
  const std::array<std::uint64_t, 4> counts{1 + (random() % 8), 1 + (random() % 4096),
                                            1U << (random() % 13), 4096};
  const int ranks = static_cast<int>(counts.at(seed % counts.size()));
  const std::vector<Extent> extents = random_extents(random);
  CAPTURE(seed, ranks);
  const Layout layout(extents, ranks);

  std::int64_t end = 0;
  for (const Segment& segment : layout.segments()) {
    REQUIRE(segment.piece_bytes % kAlignment == 0);
    REQUIRE(segment.full_offset == end);
    REQUIRE(segment.shard_offset * ranks == end);
    end += segment.piece_bytes * ranks;
  }
  REQUIRE(layout.full_bytes() == end);

  std::vector<std::pair<std::int64_t, std::int64_t>> spans{{end, end}};
  std::int64_t allowance = 0;
  for (std::size_t index = 0; index < extents.size(); ++index) {
    CAPTURE(index);
    REQUIRE(layout.full_offset(index) % kAlignment == 0);
    REQUIRE(rows_line_up(layout, extents[index], index));
    if (extents[index].bytes() > 0) {
      spans.emplace_back(layout.full_offset(index),
                         layout.full_offset(index) + extents[index].bytes());
    }
    allowance += 2 * kAlignment * extents[index].row_bytes * (ranks + 1);
  }
  for (const Gap& gap : layout.gaps()) {
    spans.emplace_back(gap.offset, gap.offset + gap.bytes);
  }
  std::ranges::sort(spans);
  for (std::size_t i = 0; i < spans.size(); ++i) {
    REQUIRE(spans[i].first == (i == 0 ? 0 : spans[i - 1].second));
  }
  // Padding is a few aligned runs of rows a rank, or what a single segment a dtype may cost.
  REQUIRE(layout.padding_bytes() <=
          allowance + (layout.full_bytes() / 200) + (65536 * std::ssize(layout.segments())));
}

TEST_CASE("a small unit is one message") {
  const std::vector<Extent> linear{{.rows = 32, .row_bytes = 128}, {.rows = 32, .row_bytes = 4}};
  REQUIRE(Layout(linear, GENERATE(2, 3, 4, 64)).segments().size() == 1);
}

TEST_CASE("a Llama 3 block has at most 0.5% of padding at powers of two up to 2,048 ranks") {
  const auto matrix = [](std::int64_t rows, std::int64_t columns) {
    return Extent{.rows = rows, .row_bytes = columns * 4};
  };
  const auto [width, hidden] =
      GENERATE(table<std::int64_t, std::int64_t>({{4096, 14336}, {8192, 28672}, {16384, 53248}}));
  const std::vector<Extent> block{
      matrix(width, width),  matrix(1024, width),   matrix(1024, width),
      matrix(width, width),  matrix(hidden, width), matrix(hidden, width),
      matrix(width, hidden), matrix(width, 1),      matrix(width, 1)};
  for (int ranks = 1; ranks <= 2048; ranks *= 2) {
    const Layout layout(block, ranks);
    CAPTURE(width, ranks);
    REQUIRE(layout.padding_bytes() * 200 <= layout.full_bytes());
    REQUIRE(layout.segments().size() <= (ranks <= 8 ? 1 : 3));
  }
}

}  // namespace
}  // namespace fsdp::detail

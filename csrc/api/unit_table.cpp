#include <fmt/format.h>
#include <fsdp/sharded_module.h>

#include <algorithm>
#include <array>
#include <ostream>

#include "api/controls.h"

namespace fsdp {

std::ostream& operator<<(std::ostream& stream, const ShardedModule& module) {
  constexpr std::size_t kColumns = 6;
  constexpr std::size_t kTextColumns = 3;
  using Row = std::array<std::string, kColumns>;
  std::vector<Row> rows{{"unit", "type", "mesh", "elements", "bytes a rank", "padding"}};
  std::int64_t all_elements = 0;
  std::int64_t all_bytes = 0;
  std::int64_t all_padding = 0;
  for (const auto& owner : detail::lock_all(module.all_)) {
    const detail::Unit& unit = owner->unit();
    std::int64_t elements = 0;
    const std::int64_t bytes = unit.layout().shard_bytes();
    for (std::size_t index = 0; index < unit.size(); ++index) {
      elements +=
          c10::multiply_integers(unit[index].as_built().sizes) * unit.groups().slices->size();
    }
    const std::int64_t padding = unit.layout().padding_bytes();
    rows.push_back(
        {unit.path().empty() ? "(root)" : unit.path(), unit.type(),
         fmt::format("{}x{}{}", unit.groups().copies->size(), unit.groups().shards->size(),
                     unit.is_sliced() ? fmt::format("x{}", unit.groups().slices->size()) : ""),
         fmt::to_string(elements), fmt::to_string(bytes), fmt::to_string(padding)});
    all_elements += elements;
    all_bytes += bytes;
    all_padding += padding;
  }
  rows.push_back({"total", "", "", fmt::to_string(all_elements), fmt::to_string(all_bytes),
                  fmt::to_string(all_padding)});

  std::array<std::size_t, kColumns> widths{};
  for (const Row& row : rows) {
    std::ranges::transform(widths, row, widths.begin(), [](std::size_t w, const auto& cell) {
      return std::max(w, cell.size());
    });
  }
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < kColumns; ++i) {
      stream << (i < kTextColumns ? fmt::format("{:<{}}", row.at(i), widths.at(i))
                                  : fmt::format("{:>{}}", row.at(i), widths.at(i)))
             << (i + 1 < kColumns ? "  " : "\n");
    }
  }
  return stream;
}

}  // namespace fsdp

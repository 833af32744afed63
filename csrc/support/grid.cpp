#include "support/grid.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

namespace fsdp::detail {

Grid::Grid(int size, int stride) {
  if (size > 1) {
    bounds_ = {stride, stride * size};
  }
}

std::optional<Grid> Grid::with_group(const std::vector<int>& ranks) {
  std::optional<Grid> grid = Grid();
  for (std::size_t inner = 1; grid && inner < ranks.size();) {
    const int stride = ranks[inner] - ranks[0];
    int size = 2;
    while (size * inner < ranks.size() && ranks[size * inner] == ranks[0] + (size * stride)) {
      ++size;
    }
    grid = stride > 0 ? grid->with(Grid(size, stride)) : std::nullopt;
    inner *= size;
  }
  return grid && !ranks.empty() && grid->group_of(ranks[0]) == ranks ? grid : std::nullopt;
}

std::optional<Grid> Grid::with(const Grid& other) const {
  return merged(other, /*keeps_other=*/true);
}

std::optional<Grid> Grid::without(const Grid& other) const {
  return merged(other, /*keeps_other=*/false);
}

std::optional<Grid> Grid::merged(const Grid& other, bool keeps_other) const {
  const auto has_stride = [](const Grid& grid, int stride) {
    return (std::ranges::upper_bound(grid.bounds_, stride) - grid.bounds_.begin()) % 2 == 1;
  };
  std::set<int> all(bounds_.begin(), bounds_.end());
  all.insert(other.bounds_.begin(), other.bounds_.end());
  Grid result;
  int previous = 1;
  for (const int bound : all) {
    if (bound % previous != 0) {
      return std::nullopt;
    }
    previous = bound;
    const bool is_kept = has_stride(other, bound) ? keeps_other : has_stride(*this, bound);
    if (is_kept != has_stride(result, bound)) {
      result.bounds_.push_back(bound);
    }
  }
  return result;
}

int Grid::size() const {
  int size = 1;
  for (std::size_t i = 0; i < bounds_.size(); i += 2) {
    size *= bounds_[i + 1] / bounds_[i];
  }
  return size;
}

int Grid::index_of(int rank) const {
  int index = 0;
  int weight = 1;
  for (std::size_t i = 0; i < bounds_.size(); i += 2) {
    index += rank % bounds_[i + 1] / bounds_[i] * weight;
    weight *= bounds_[i + 1] / bounds_[i];
  }
  return index;
}

int Grid::rank_at(int member, int index) const {
  for (std::size_t i = 0; i < bounds_.size(); i += 2) {
    const int size = bounds_[i + 1] / bounds_[i];
    member += ((index % size) - (member / bounds_[i] % size)) * bounds_[i];
    index /= size;
  }
  return member;
}

std::vector<int> Grid::group_of(int member) const {
  std::vector<int> ranks(size());
  std::ranges::generate(ranks, [&, index = 0]() mutable { return rank_at(member, index++); });
  return ranks;
}

std::vector<std::pair<int, int>> Grid::axes() const {
  std::vector<std::pair<int, int>> all;
  for (std::size_t i = bounds_.size(); i > 0; i -= 2) {
    all.emplace_back(bounds_[i - 1] / bounds_[i - 2], bounds_[i - 2]);
  }
  return all;
}

std::string Grid::describe() const {
  std::string text;
  for (const auto& [size, stride] : axes()) {
    text += fmt::format("{}{}", text.empty() ? "" : " by ", size);
    text += stride > 1 ? fmt::format(" ({} apart)", stride) : "";
  }
  return text.empty() ? "1" : text;
}

}  // namespace fsdp::detail

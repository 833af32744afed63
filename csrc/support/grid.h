#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace fsdp::detail {

/// Some axes of a mesh of ranks. They split the world into equal *groups*, each of the ranks that
/// differ only along these axes. With no axes, every rank is a group of its own.
class Grid {
 public:
  Grid() = default;
  /// One axis of `size` ranks that lie `stride` apart.
  explicit Grid(int size, int stride = 1);
  /// The grid of which these ranks are a group, if there is one.
  static std::optional<Grid> with_group(const std::vector<int>& ranks);

  // Neither has a result if the two can't be axes of one mesh, as pairs and triples can't.
  [[nodiscard]] std::optional<Grid> with(const Grid& other) const;
  [[nodiscard]] std::optional<Grid> without(const Grid& other) const;

  /// Of one group.
  [[nodiscard]] int size() const;
  /// A rank's place in its group, whose ranks are in ascending order.
  [[nodiscard]] int index_of(int rank) const;
  /// The rank at that place in the group of `member`.
  [[nodiscard]] int rank_at(int member, int index) const;
  [[nodiscard]] std::vector<int> group_of(int member) const;

  /// The size and the stride of each axis, from the outermost on.
  [[nodiscard]] std::vector<std::pair<int, int>> axes() const;
  /// Such as "4", or "2 (4 apart)".
  [[nodiscard]] std::string describe() const;
  bool operator==(const Grid&) const = default;

 private:
  [[nodiscard]] std::optional<Grid> merged(const Grid& other, bool keeps_other) const;

  // For each axis from the innermost on, its stride and then its stride times its size. Axes that
  // would share such a bound are one.
  std::vector<int> bounds_;
};

}  // namespace fsdp::detail

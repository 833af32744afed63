#pragma once

#include <optional>

#include "support/grid.h"

namespace fsdp::detail {

/// What each axis of the world means to one unit. Along `slices` the ranks compute with different
/// parts of its parameters, along `shards` they share the storage of such a part, and along
/// `copies` they store the same.
struct MeshShape {
  Grid slices{};
  Grid shards{};
  Grid copies{};
  Grid holders{};                ///< Slices and shards: together they store each element once.
  Grid peers{};                  ///< Shards and copies: they compute with the same elements.
  int shards_after_forward = 1;  ///< Divides the number of shards.

  /// The slices take their axes away from the shards. No result if the three don't fit together.
  static std::optional<MeshShape> of(int ranks, const Grid& shard_over, const Grid& slices = {});

  /// The same mesh for parameters that are slices.
  [[nodiscard]] std::optional<MeshShape> sliced(const Grid& along) const;

  [[nodiscard]] int ranks() const { return holders.size() * copies.size(); }
  /// In the world.
  [[nodiscard]] int rank_of(int copy, int holder) const {
    return holders.rank_at(copies.rank_at(0, copy), holder);
  }
};

}  // namespace fsdp::detail

#include "comm/transport/mesh_shape.h"

#include <numeric>

namespace fsdp::detail {

std::optional<MeshShape> MeshShape::of(int ranks, const Grid& shard_over, const Grid& slices) {
  const Grid world(ranks);
  const auto holders = shard_over.with(slices);
  const auto shards = shard_over.without(slices);
  const auto peers = world.without(slices);
  const auto copies = holders ? world.without(*holders) : std::nullopt;
  if (!holders || !shards || !peers || !copies || holders->size() * copies->size() != ranks) {
    return std::nullopt;
  }
  return MeshShape{slices, *shards, *copies, *holders, *peers, shards->size()};
}

std::optional<MeshShape> MeshShape::sliced(const Grid& along) const {
  std::optional<MeshShape> mesh = of(ranks(), shards, along);
  if (mesh) {
    const int common = std::gcd(shards_after_forward, mesh->shards.size());
    mesh->shards_after_forward = common > 1 ? common : mesh->shards.size();
  }
  return mesh;
}

}  // namespace fsdp::detail

#include "comm/transport/mesh_shape.h"

#include <catch2/catch_test_macros.hpp>

#include <algorithm>
#include <array>
#include <random>
#include <set>

using fsdp::detail::Grid;
using fsdp::detail::MeshShape;

TEST_CASE("every rank has one place among a mesh's slices, shards and copies", "[mesh_shape]") {
  std::mt19937 random(20);  // NOLINT(*-random-generator-seed,cert-*): the test is seeded.
  for (int round = 0; round < 300; ++round) {
    Grid shard_over;
    Grid slices;
    int ranks = 1;
    for (int axis = 0; axis < 4; ++axis) {
      const Grid own(1 + static_cast<int>(random() % 3), ranks);
      ranks *= own.size();
      for (Grid* const grid : {&shard_over, &slices}) {
        *grid = random() % 2 == 0 ? grid->with(own).value_or(Grid()) : *grid;
      }
    }
    const MeshShape mesh = MeshShape::of(ranks, shard_over, slices).value_or(MeshShape());
    REQUIRE(mesh.slices.size() * mesh.shards.size() * mesh.copies.size() == ranks);
    std::set<std::array<int, 3>> places;
    for (int rank = 0; rank < ranks; ++rank) {
      places.insert(
          {slices.index_of(rank), mesh.shards.index_of(rank), mesh.copies.index_of(rank)});
      REQUIRE(mesh.rank_of(mesh.copies.index_of(rank), mesh.holders.index_of(rank)) == rank);
      REQUIRE(std::ranges::is_sorted(mesh.peers.group_of(rank)));
      REQUIRE(Grid::with_group(slices.group_of(rank)) == slices);
      for (const int peer : mesh.peers.group_of(rank)) {
        REQUIRE(slices.index_of(peer) == slices.index_of(rank));
      }
    }
    REQUIRE(std::ssize(places) == ranks);
  }
}

TEST_CASE("groups that can't be axes of one mesh make none", "[mesh_shape]") {
  REQUIRE_FALSE(MeshShape::of(6, Grid(3), Grid(2)));
  REQUIRE_FALSE(MeshShape::of(4, Grid(8)));
  REQUIRE_FALSE(Grid::with_group({1, 2}));
  REQUIRE_FALSE(Grid::with_group({2, 0}));
  REQUIRE_FALSE(Grid::with_group({0, 1, 3}));
  REQUIRE(MeshShape::of(6, Grid(3), Grid(2, 3)));
}

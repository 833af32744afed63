#pragma once

#include <vector>

namespace fsdp::detail {

/// Up to this many ranks, each is every other's neighbour.
inline constexpr int kFullyLinkedRanks = 32;

/// The ranks that one keeps a connection to, in ascending order. In a larger job those are the ones
/// at a power of two ahead and behind, so any rank is about log2(size) / 2 hops away, by many
/// paths.
std::vector<int> neighbours_of(int rank, int size);

}  // namespace fsdp::detail

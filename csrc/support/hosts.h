#pragma once

#include <algorithm>
#include <vector>

namespace fsdp::detail {

/// The ranks of each host, in ascending order. `hosts` gives each rank's, numbered from 0.
inline std::vector<std::vector<int>> members_of(const std::vector<int>& hosts) {
  std::vector<std::vector<int>> members(std::ranges::max(hosts) + 1);
  for (int rank = 0; rank < std::ssize(hosts); ++rank) {
    members[hosts[rank]].push_back(rank);
  }
  return members;
}

}  // namespace fsdp::detail

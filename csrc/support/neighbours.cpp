#include "support/neighbours.h"

#include <set>

namespace fsdp::detail {

std::vector<int> neighbours_of(int rank, int size) {
  std::set<int> ranks;
  for (int distance = 1; distance < size; distance += size <= kFullyLinkedRanks ? 1 : distance) {
    ranks.insert({(rank + distance) % size, (rank + size - distance) % size});
  }
  return {ranks.begin(), ranks.end()};
}

}  // namespace fsdp::detail

#include "support/rank_list.h"

namespace fsdp::detail {

std::string describe_ranks(const std::vector<int>& ranks) {
  constexpr int kMaxRuns = 12;
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  std::size_t first = 0;
  for (int runs = 0; first < ranks.size() && runs < kMaxRuns; ++runs) {
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) {
      ++last;
    }
    text += (runs > 0 ? ", " : "") + std::to_string(ranks[first]);
    text += last > first ? "-" + std::to_string(ranks[last]) : "";
    first = last + 1;
  }
  return first < ranks.size() ? text + " and " + std::to_string(ranks.size() - first) + " more"
                              : text;
}

}  // namespace fsdp::detail

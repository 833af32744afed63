#include "engine/agreement/disagreement.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <sstream>

#include "support/rank_list.h"

namespace fsdp::detail {
namespace {

std::string first_difference(const std::vector<std::string>& purposes) {
  const auto other =
      std::ranges::find_if(purposes, [&](const auto& p) { return p != purposes[0]; });
  const auto rank = other - purposes.begin();
  std::istringstream ours(purposes[0]);
  std::istringstream theirs(*other);
  const auto next_line = [](std::istream& text) {
    std::string line;
    return std::getline(text, line) ? line : "nothing more";
  };
  const std::string what = next_line(ours);
  if (const std::string what_else = next_line(theirs); what != what_else) {
    return fmt::format(
        "the ranks are out of step: rank 0 is {}, but rank {} is {}. Every rank must make these "
        "calls in the same order.",
        what, rank, what_else);
  }
  std::string our_line;
  std::string their_line;
  while (our_line == their_line && (ours || theirs)) {
    our_line = next_line(ours);
    their_line = next_line(theirs);
  }
  return fmt::format("every rank is {}, but they differ: rank 0 has {}, and rank {} has {}", what,
                     our_line, rank, their_line);
}

}  // namespace

std::string describe_disagreement(const std::vector<std::string>& purposes,
                                  const std::vector<std::string>& places) {
  constexpr std::size_t kMaxGroups = 6;
  std::map<std::string_view, std::vector<int>> by_purpose;
  for (int rank = 0; rank < std::ssize(purposes); ++rank) {
    by_purpose[purposes[rank]].push_back(rank);
  }
  // The smallest group is the likeliest to be at fault.
  std::vector<std::pair<std::size_t, std::vector<int>>> groups;
  groups.reserve(by_purpose.size());
  for (const auto& [purpose, ranks] : by_purpose) {
    groups.emplace_back(ranks.size(), ranks);
  }
  std::ranges::sort(groups);
  groups.resize(std::min(groups.size(), kMaxGroups));
  std::string text = first_difference(purposes);
  for (const auto& [size, ranks] : groups) {
    text += fmt::format("\n  {}: {}", describe_ranks(ranks), places[ranks.front()]);
  }
  return text;
}

}  // namespace fsdp::detail

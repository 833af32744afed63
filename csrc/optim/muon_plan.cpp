#include "optim/muon_plan.h"

#include <algorithm>
#include <map>
#include <ranges>

namespace fsdp::detail {

std::vector<std::vector<MuonJob>> plan_muon(std::vector<MuonJob> jobs, int ranks) {
  // Those with no choice go first, and then the largest.
  std::ranges::stable_sort(jobs, {}, [&](const MuonJob& job) {
    return std::pair(job.holders.size() > 1 || job.mesh->copies.size() > 1, -job.cost);
  });
  std::vector<double> loads(ranks);
  std::vector<double> starts;
  double largest = 0;
  for (MuonJob& job : jobs) {
    std::optional<std::pair<double, std::int64_t>> best;
    for (int copy = 0; copy < job.mesh->copies.size(); ++copy) {
      for (const auto& [holder, box] : job.holders) {
        const int rank = job.mesh->rank_of(copy, holder);
        if (const std::pair rating(loads[rank], -box.cells()); !best || rating < *best) {
          best = rating;
          job.owner = rank;
        }
      }
    }
    starts.push_back(loads[job.owner]);
    loads[job.owner] += job.cost;
    largest = std::max(largest, job.cost);
  }
  // More rounds would hold less memory, and take more collectives.
  constexpr double kRounds = 16;
  const double round = std::max(largest, std::ranges::max(loads) / kRounds);
  std::map<std::int64_t, std::vector<MuonJob>> by_start;
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    by_start[static_cast<std::int64_t>(starts[i] / round)].push_back(std::move(jobs[i]));
  }
  std::vector<std::vector<MuonJob>> rounds;
  std::ranges::move(std::views::values(by_start), std::back_inserter(rounds));
  return rounds;
}

}  // namespace fsdp::detail

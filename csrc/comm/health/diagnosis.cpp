#include "comm/health/diagnosis.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>
#include <span>

namespace fsdp::detail {
namespace {

// From the likeliest cause of a failure to the least likely.
enum class Standing : std::uint8_t { Died, Silent, Failed, Exited, Left, Busy, Unheard, Waiting };

Standing standing_of(const Sighting& sighting) {
  if (!sighting.report) {
    return Standing::Unheard;
  }
  switch (sighting.report->fate) {
    case Fate::Died:
      return Standing::Died;
    case Fate::Failed:
      return Standing::Failed;
    case Fate::Exited:
      return Standing::Exited;
    case Fate::Left:
      return Standing::Left;
    case Fate::GaveUp:
    case Fate::Alive:
      break;
  }
  if (sighting.silence && sighting.report->fate == Fate::Alive) {
    return Standing::Silent;
  }
  return sighting.report->waiting ? Standing::Waiting : Standing::Busy;
}

std::string in_seconds(std::int64_t milliseconds) {
  return fmt::format("{:.1f} s", static_cast<double>(milliseconds) / 1000);
}

std::string describe_standing(const Sighting& sighting) {
  const Report report = sighting.report.value_or(Report());
  const std::string place = fmt::format("{}, {}", describe_step(report.step), report.doing.text());
  switch (standing_of(sighting)) {
    case Standing::Died:
      return fmt::format("has died; it was last {}", place);
    case Standing::Silent:
      return fmt::format(
          "has been silent for {}, so it is frozen, or its host or link is down; it was last {}",
          in_seconds(sighting.silence.value_or(std::chrono::milliseconds()).count()), place);
    case Standing::Failed:
      return fmt::format("failed {}: {}", place, report.reason.text());
    case Standing::Exited:
    case Standing::Left:
      return fmt::format("{}; it was last {}", report.reason.text(), place);
    case Standing::Busy:
      return fmt::format(
          "has been busy elsewhere for {}, in the program's own code or a collective of its own; "
          "it was last {}",
          in_seconds(report.still_ms), place);
    case Standing::Waiting:
      return fmt::format("is {}", place);
    case Standing::Unheard:
      break;
  }
  return "has never been in touch";
}

}  // namespace

std::string describe_step(std::int64_t step) {
  return step == 0 ? "before the first step" : fmt::format("in step {}", step);
}

bool is_culprit(const Sighting& sighting) {
  return standing_of(sighting) <= Standing::Left;
}

bool has_culprit(const Sightings& ranks) {
  return std::ranges::any_of(std::views::values(ranks), is_culprit);
}

std::vector<int> by_suspicion(const Sightings& ranks) {
  const auto keys = std::views::keys(ranks);
  std::vector<int> order(keys.begin(), keys.end());
  std::ranges::stable_sort(order, {}, [&](int rank) { return standing_of(ranks.at(rank)); });
  return order;
}

std::string diagnose(Sightings ranks) {
  if (has_culprit(ranks)) {
    std::erase_if(ranks, [](const auto& entry) { return !is_culprit(entry.second); });
  }
  const std::vector<int> order = by_suspicion(ranks);
  const std::size_t named = std::min(order.size(), kMaxNamedRanks);
  std::string text;
  for (const int rank : std::span(order).first(named)) {
    text += fmt::format("{}rank {} {}", text.empty() ? "" : "\n  ", rank,
                        describe_standing(ranks.at(rank)));
  }
  return order.size() > named ? fmt::format("{}\n  and {} more", text, order.size() - named) : text;
}

}  // namespace fsdp::detail

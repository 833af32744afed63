#include "comm/health/diagnosis.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>
#include <vector>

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

bool is_culprit(const Sighting& sighting) {
  return standing_of(sighting) <= Standing::Left;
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

bool has_culprit(std::span<const Sighting> ranks) {
  return std::ranges::any_of(ranks, is_culprit);
}

std::string diagnose(std::span<const Sighting> ranks, int own_rank) {
  constexpr std::size_t kMaxNamed = 8;
  const bool only_culprits = has_culprit(ranks);
  std::vector<std::pair<Standing, int>> named;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    if (rank != own_rank && (!only_culprits || is_culprit(ranks[rank]))) {
      named.emplace_back(standing_of(ranks[rank]), rank);
    }
  }
  std::ranges::sort(named);
  std::string text;
  for (const auto& [standing, rank] : std::span(named).first(std::min(named.size(), kMaxNamed))) {
    text += fmt::format("{}rank {} {}", text.empty() ? "" : "\n  ", rank,
                        describe_standing(ranks[rank]));
  }
  return named.size() > kMaxNamed ? fmt::format("{}\n  and {} more", text, named.size() - kMaxNamed)
                                  : text;
}

}  // namespace fsdp::detail

#pragma once

// From what is known of each rank to the words of an error. It is plain logic.

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "comm/health/report.h"

namespace fsdp::detail {

struct Sighting {
  std::optional<Report> report;  ///< Empty for a rank that has never been in touch.
  std::optional<std::chrono::milliseconds> silence{};  ///< Set if it has missed its reports.
};

/// Of the other ranks that anything is known of, by rank.
using Sightings = std::map<int, Sighting>;

/// A diagnosis names at most this many ranks.
inline constexpr std::size_t kMaxNamedRanks = 8;

/// Such as "in step 3".
std::string describe_step(std::int64_t step);

/// Whether the rank is gone, by its own doing and not for want of another.
bool is_culprit(const Sighting& sighting);
bool has_culprit(const Sightings& ranks);

/// The ranks, from the likeliest cause of a failure to the least likely.
std::vector<int> by_suspicion(const Sightings& ranks);

/// Names the culprits, with what each was last doing. If there are none, it says where every rank
/// is, beginning with those that aren't waiting.
std::string diagnose(Sightings ranks);

}  // namespace fsdp::detail

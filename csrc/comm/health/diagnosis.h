#pragma once

// From what is known of each rank to the words of an error. It is plain logic.

#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "comm/health/report.h"

namespace fsdp::detail {

struct Sighting {
  std::optional<Report> report;  ///< Empty for a rank that has never been in touch.
  std::optional<std::chrono::milliseconds> silence{};  ///< Set if it has missed its reports.
};

/// Such as "in step 3".
std::string describe_step(std::int64_t step);

/// Whether a rank is gone, by its own doing and not for want of another.
bool has_culprit(std::span<const Sighting> ranks);

/// Names those ranks, with what each was last doing. If there are none, it says where every other
/// rank is, beginning with those that aren't waiting.
std::string diagnose(std::span<const Sighting> ranks, int own_rank);

}  // namespace fsdp::detail

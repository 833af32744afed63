#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace fsdp::detail {

/// How the ranks were found out of step. All have the same one.
struct Disagreement {
  enum class Kind : std::uint8_t {
    Purposes,   ///< They have come to different meetings.
    Backwards,  ///< The same, and some of them are at the end of a backward.
    Writes,     ///< They have updated their shards differently.
  };

  Kind kind = Kind::Purposes;
  std::string text;
};

/// Says how the ranks' purposes differ, and where the ranks with each purpose are. Both lists are
/// by rank. `Coordinator::meet` gives the form of a purpose.
std::string describe_disagreement(const std::vector<std::string>& purposes,
                                  const std::vector<std::string>& places);

}  // namespace fsdp::detail

#pragma once

#include <string>
#include <vector>

namespace fsdp::detail {

/// Says how the ranks' purposes differ, and where the ranks with each purpose are. Both lists are
/// by rank. `Coordinator::meet` gives the form of a purpose.
std::string describe_disagreement(const std::vector<std::string>& purposes,
                                  const std::vector<std::string>& places);

}  // namespace fsdp::detail

#pragma once

#include <string>
#include <vector>

namespace fsdp::detail {

/// Such as "rank 2" or "ranks 0-3, 7", from ascending ranks. A long list is cut short.
std::string describe_ranks(const std::vector<int>& ranks);

}  // namespace fsdp::detail

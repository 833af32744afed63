#pragma once

// Export lists a tied tensor under each of its names, and its graph reads only one of them.

#include <map>
#include <set>
#include <string>
#include <vector>

#include "import/program.h"

namespace fsdp::detail::importing {

std::set<Slot> slots_read_by(const Graph& graph);

/// For each lifted tensor, the position of the one that stands for it, which is mostly its own.
/// `given` is the program's word on it. Throws if the file can't tell.
std::vector<std::size_t> find_ties(const Program& program,
                                   const std::map<std::string, std::string>& given);

}  // namespace fsdp::detail::importing

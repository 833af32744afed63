#include "runtime/briefing.h"

#include <fmt/format.h>

#include <sstream>

namespace fsdp::detail {

std::string Briefing::encode() const {
  return fmt::format("{:d} {} {} {} {} {}", follows, static_cast<char>(summons), writes, reductions,
                     gradients, trains);
}

Briefing Briefing::decode(const std::string& text) {
  Briefing briefing;
  char summons = 0;
  std::istringstream(text) >> briefing.follows >> summons >> briefing.writes >>
      briefing.reductions >> briefing.gradients >> briefing.trains;
  briefing.summons = static_cast<Summons>(summons);
  return briefing;
}

}  // namespace fsdp::detail

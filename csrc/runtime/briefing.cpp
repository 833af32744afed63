#include "runtime/briefing.h"

#include <fmt/ranges.h>

#include <sstream>

namespace fsdp::detail {

std::string Briefing::encode() const {
  return fmt::format("{:d} {} {} {} {} {} {}\n{}", follows, static_cast<char>(summons), writes,
                     fmt::join(reduction, " "), reductions, gradients, trains, purpose);
}

Briefing Briefing::decode(const std::string& text) {
  Briefing briefing;
  char summons = 0;
  const std::size_t end = text.find('\n');
  std::istringstream(text.substr(0, end)) >> briefing.follows >> summons >> briefing.writes >>
      briefing.reduction[0] >> briefing.reduction[1] >> briefing.reduction[2] >>
      briefing.reductions >> briefing.gradients >> briefing.trains;
  briefing.purpose = text.substr(end + 1);
  briefing.summons = static_cast<Summons>(summons);
  return briefing;
}

}  // namespace fsdp::detail

#include "engine/agreement/join_status.h"

#include <fmt/ranges.h>

#include <sstream>

namespace fsdp::detail {

std::string JoinStatus::encode() const {
  return fmt::format("{:d} {} {} {} {} {} {}\n{}", follows, static_cast<char>(kind), writes,
                     fmt::join(reduction, " "), reductions, gradients, trains, purpose);
}

JoinStatus JoinStatus::decode(const std::string& text) {
  JoinStatus status;
  char kind = 0;
  const std::size_t end = text.find('\n');
  std::istringstream(text.substr(0, end)) >> status.follows >> kind >> status.writes >>
      status.reduction[0] >> status.reduction[1] >> status.reduction[2] >> status.reductions >>
      status.gradients >> status.trains;
  status.purpose = text.substr(end + 1);
  status.kind = static_cast<MeetingKind>(kind);
  return status;
}

}  // namespace fsdp::detail

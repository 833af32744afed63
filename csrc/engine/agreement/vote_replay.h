#pragma once

// The votes of a fixed route. Once two steps in a row have had the same, every rank knows what the
// others will say. So it only checks that it says the same again itself, and takes the rest as
// said.

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "comm/transport/control.h"

namespace fsdp::detail {

class VoteReplay {
 public:
  /// Whether votes are replayed, and no longer taken.
  [[nodiscard]] bool is_fixed() const { return is_fixed_; }

  /// Until then. `all` is the different ballots among the ranks'.
  void record(Message own, std::vector<Message> all, std::string doing);
  /// All ranks call it straight after the last vote of a step, and come to the same conclusion. If
  /// many steps have gone by and no two were alike, it says why.
  std::optional<std::string> end_step(ControlChannel& channel);

  /// The ballots of the next vote, or null if this rank's is not the one on record.
  const std::vector<Message>* replay(const Message& own);

 private:
  struct Vote {
    Message own;
    std::vector<Message> all;
    std::string doing;  // For a message.
  };

  std::vector<Vote> last_step_;
  std::vector<Vote> this_step_;
  int steps_ = 0;
  std::size_t next_ = 0;
  bool is_fixed_ = false;
};

}  // namespace fsdp::detail

#include "engine/agreement/vote_replay.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace fsdp::detail {

void VoteReplay::record(Message own, std::vector<Message> all, std::string doing) {
  this_step_.push_back({std::move(own), std::move(all), std::move(doing)});
}

std::optional<std::string> VoteReplay::end_step(ControlChannel& channel) {
  constexpr int kPatience = 16;
  const auto [now, before] = std::ranges::mismatch(
      this_step_, last_step_,
      [](const Vote& a, const Vote& b) { return a.own == b.own && a.all == b.all; });
  const Message difference = now == this_step_.end() ? Message() : message_of(now->doing);
  const Message any = channel.distinct(difference).back();
  is_fixed_ = any.empty();
  last_step_ = std::exchange(this_step_, {});
  if (is_fixed_ || ++steps_ < kPatience) {
    return std::nullopt;
  }
  return fmt::format("each of {} has differed from the one before, the last by the time of {}",
                     steps_, text_of(any));
}

const std::vector<Message>* VoteReplay::replay(const Message& own) {
  const Vote& vote = last_step_[next_];
  next_ = (next_ + 1) % last_step_.size();
  return vote.own == own ? &vote.all : nullptr;
}

}  // namespace fsdp::detail

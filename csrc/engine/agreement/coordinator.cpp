#include "engine/agreement/coordinator.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>
#include <utility>

#include "support/fail.h"
#include "support/hash.h"

namespace fsdp::detail {
namespace {

// A *ballot* is one rank's message in a vote, and these are its words. The dropped units follow,
// and then the meeting's payload.
enum Word : std::uint8_t {
  kWant,
  kLogHash,
  kMode,
  kPurpose,
  kKind,
  kWrites,
  kFactors,
  kNeedsMore,
  kStepsInBackward,
  kDroppedWords,
  kHeaderWords
};

constexpr std::int64_t kNoWant = -1;

MeetingKind kind_in(const Message& ballot) {
  return static_cast<MeetingKind>(ballot[kKind]);
}

bool purposes_differ(const std::vector<Message>& ballots) {
  return std::ranges::any_of(
      ballots, [&](const Message& ballot) { return ballot[kPurpose] != ballots[0][kPurpose]; });
}

}  // namespace

struct Coordinator::Vote {
  bool all_meet = true;
  bool purposes_agree = true;
  std::set<MeetingKind> kinds;
  bool declined = false;
  std::optional<Disagreement> other_writes;
  std::set<UnitId> removed;
  std::vector<Message> payloads;
};

void Coordinator::perform() {
  for (const Action action : std::exchange(actions_, {})) {
    units_->perform(action);
  }
}

std::optional<Disagreement> Coordinator::require(Event event) {
  while (!scheduler_.request(event, actions_)) {
    perform();
    if (Vote result = vote(event, 0, {}, MeetingKind::Other);
        result.other_writes || result.removed.contains(event.unit)) {
      return std::move(result.other_writes);
    }
  }
  perform();
  return std::nullopt;
}

Coordinator::Outcome Coordinator::meet(const std::string& purpose, const Message& payload,
                                       MeetingKind kind) {
  while (true) {
    scheduler_.play_out(actions_);
    perform();
    Vote result = vote(std::nullopt, stable_hash(purpose), payload, kind);
    if (result.other_writes || result.declined) {
      return {.disagreement = std::move(result.other_writes), .declined = result.declined};
    }
    if (!result.all_meet) {
      continue;
    }
    if (result.purposes_agree) {
      std::ranges::sort(result.payloads);
      const auto repeats = std::ranges::unique(result.payloads);
      result.payloads.erase(repeats.begin(), repeats.end());
      const bool suffice = result.payloads.size() == 1 || kind == MeetingKind::FinishBackward;
      return {.payloads =
                  Payloads(suffice ? std::move(result.payloads) : channel_.exchange(payload))};
    }
    if (result.kinds.contains(MeetingKind::Joined)) {
      return {.needs_joined_ranks = true};
    }
    const std::vector<std::string> purposes = channel_.exchange_text(purpose);
    const std::vector<std::string> places =
        channel_.exchange_text(context_->progress().describe_with_unit());
    const bool some_finish =
        result.kinds.contains(MeetingKind::FinishBackward) && result.kinds.size() > 1;
    return {.disagreement = Disagreement{
                some_finish ? Disagreement::Kind::Backwards : Disagreement::Kind::Purposes,
                describe_disagreement(purposes, places)}};
  }
}

void Coordinator::release_all(bool end_of_backward) {
  residency().release_all(actions_, end_of_backward);
  perform();
  may_hold_copies_ = !residency().empty();
}

// The ranks have not all come to the same proposal. The smallest group of proposers is declined,
// since it is the likeliest to have made an extra call, and may come to the others' meeting next.
// But if all ranks ask for rows, they may just do so in different orders, as when they save an
// optimizer. Then all are declined and served, so that none gets ahead.
bool Coordinator::decline(const std::vector<Message>& messages, const Vote& vote) {
  std::map<std::int64_t, std::pair<int, int>> groups;  // By purpose: their size and first rank.
  bool all_ask = true;
  for (int rank = 0; rank < std::ssize(messages); ++rank) {
    const bool proposes = kind_in(messages[rank]) == MeetingKind::Proposal;
    all_ask &= proposes && !vote.payloads[rank].empty();
    if (proposes) {
      ++groups.try_emplace(messages[rank][kPurpose], 0, rank).first->second.first;
    }
  }
  const std::pair<int, int> smallest = std::ranges::min(std::views::values(groups));
  const Message& own = messages[channel_.rank()];
  bool is_declined = false;
  for (const auto& [purpose, group] : groups) {
    const bool is_own = kind_in(own) == MeetingKind::Proposal && own[kPurpose] == purpose;
    if (const Message& request = vote.payloads[group.second]; all_ask || group == smallest) {
      is_declined |= is_own;
      if (!request.empty()) {
        rows_->serve(RowRequest::decode(request), is_own);
      }
    }
  }
  return is_declined;
}

// The words that a steady step repeats. Looking through all units for a parameter that was unfrozen
// only saves a later vote, so a step does it once.
Message Coordinator::ballot(std::optional<Event> want, std::uint64_t purpose, MeetingKind kind) {
  const bool looks_at_all = std::exchange(has_just_met_, !want);
  const bool needs_more =
      want && units_->reducer().needs_more(looks_at_all ? std::nullopt : std::optional(want->unit));
  Message words(kHeaderWords);
  words[kWant] = want ? want->encode() : kNoWant;
  words[kLogHash] = static_cast<std::int64_t>(scheduler_.ballot(want).log_hash);
  words[kMode] = static_cast<std::int64_t>(units_->reduction_mode());
  words[kPurpose] = static_cast<std::int64_t>(purpose);
  words[kKind] = static_cast<std::int64_t>(kind);
  words[kNeedsMore] = needs_more ? 1 : 0;
  words[kStepsInBackward] = units_->steps_in_backward() ? 1 : 0;
  return words;
}

// Completes this rank's ballot. The result is by rank where the senders must be counted, and else
// has each different ballot once.
std::vector<Message> Coordinator::exchange_ballots(Message& own, bool meets) {
  if (replay_ && replay_->is_fixed()) {
    if (const std::vector<Message>* const messages = replay_->replay(own)) {
      return *messages;
    }
    fail(
        "this step has left the fixed route. Inside an fsdp::FixedRoute scope every step must use "
        "the same units and make the same calls as the one before. End the scope to do anything "
        "else.");
  }
  ++votes_;
  const Tracer::Span span(context_->tracer(), Tracer::Activity::Vote);
  const Message repeatable = replay_ ? own : Message();
  const auto [writes, factors] = writes_->log().digests(meets);
  const Message dropped = units_->take_dropped();
  own[kWrites] = static_cast<std::int64_t>(writes);
  own[kFactors] = static_cast<std::int64_t>(factors);
  own[kDroppedWords] = std::ssize(dropped);
  own.insert(own.begin() + kHeaderWords, dropped.begin(), dropped.end());
  std::vector<Message> messages = channel_.distinct(own);
  const auto counts_senders = [differ = purposes_differ(messages)](const Message& message) {
    return message[kDroppedWords] > 0 || (kind_in(message) == MeetingKind::Proposal && differ);
  };
  if (std::ranges::any_of(messages, counts_senders)) {
    messages = channel_.exchange(own);
  }
  if (replay_) {
    std::vector<Message> repeatables = messages;
    for (Message& message : repeatables) {
      message[kWrites] = message[kFactors] = 0;
    }
    replay_->record(repeatable, std::move(repeatables), context_->progress().doing());
  }
  return messages;
}

Coordinator::Vote Coordinator::vote(std::optional<Event> want, std::uint64_t purpose,
                                    const Message& payload, MeetingKind kind) {
  if (!may_hold_copies_) {
    writes_->note_no_copies();
  }
  Message own = ballot(want, purpose, kind);
  own.insert(own.end(), payload.begin(), payload.end());
  const std::vector<Message> messages = exchange_ballots(own, /*meets=*/!want);

  Vote result;
  std::vector<Ballot> ballots;
  bool any_needs_more = false;
  bool all_step_in_backward = true;
  for (const Message& message : messages) {
    const bool wants = message[kWant] != kNoWant;
    ballots.push_back({.want = wants ? std::optional(Event::decode(message[kWant])) : std::nullopt,
                       .log_hash = static_cast<std::uint64_t>(message[kLogHash]),
                       .mode = static_cast<std::uint64_t>(message[kMode])});
    any_needs_more |= message[kNeedsMore] != 0;
    all_step_in_backward &= message[kStepsInBackward] != 0;
    result.all_meet &= !wants;
    result.purposes_agree &= message[kPurpose] == own[kPurpose];
    result.kinds.insert(kind_in(message));
    const auto end_of_dropped = message.begin() + kHeaderWords + message[kDroppedWords];
    for (auto unit = message.begin() + kHeaderWords; unit != end_of_dropped; ++unit) {
      if (units_->count_drop(static_cast<UnitId>(*unit))) {
        result.removed.insert(static_cast<UnitId>(*unit));
      }
    }
    result.payloads.emplace_back(end_of_dropped, message.end());
  }

  units_->reducer().follow_vote(any_needs_more, all_step_in_backward);
  for (const UnitId unit : result.removed) {
    scheduler_.remove_unit(unit, actions_);
    perform();
    units_->remove(unit);
  }
  const auto differs_in = [&](Word word) {
    return std::ranges::any_of(messages, [&](const Message& m) { return m[word] != own[word]; });
  };
  // The others may have gone on to their optimizer's step, so this is no time to compare writes.
  if (result.kinds.contains(MeetingKind::Proposal) && !result.purposes_agree) {
    result.all_meet = false;
    result.declined = decline(messages, result);
    return result;
  }
  // Ranks that meet for different purposes are told of that instead.
  const bool differ = differs_in(kWrites) || (result.all_meet && differs_in(kFactors));
  if (replay_ && replay_->is_fixed()) {
    writes_->log().keep_for_later(/*may_ask_device=*/!context_->memory().streams().is_capturing());
  } else if (const bool compares = !result.all_meet || result.purposes_agree; compares && differ) {
    ControlChannel channel = context_->channel();
    result.other_writes = {Disagreement::Kind::Writes,
                           writes_->describe_difference(*units_, channel, result.all_meet)};
  } else if (compares) {
    writes_->log().clear(result.all_meet);
  }
  for (Ballot& ballot : ballots) {
    if (ballot.want && (result.other_writes || result.removed.contains(ballot.want->unit))) {
      ballot.want.reset();
    }
  }
  may_hold_copies_ |=
      !scheduler_.tally(ballots, [this](const EventLog& t) { return exchange_logs(t); });
  return result;
}

std::vector<EventLog> Coordinator::exchange_logs(const EventLog& own) {
  Message words(own.size());
  std::ranges::transform(own, words.begin(), &Event::encode);
  std::vector<EventLog> logs;
  for (const Message& message : channel_.distinct(words)) {
    std::ranges::transform(message, logs.emplace_back(message.size()).begin(), &Event::decode);
  }
  return logs;
}

}  // namespace fsdp::detail

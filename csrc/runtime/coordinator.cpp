#include "runtime/coordinator.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>
#include <utility>

#include "runtime/disagreement.h"
#include "support/hash.h"

namespace fsdp::detail {
namespace {

// A ballot's words. The dropped units follow, and then the meeting's payload.
enum Word : std::uint8_t {
  kWant,
  kTraceHash,
  kMode,
  kPurpose,
  kProposes,
  kWrites,
  kFactors,
  kDroppedWords,
  kHeaderWords
};

constexpr std::int64_t kNoWant = -1;

}  // namespace

struct Coordinator::Vote {
  bool all_meet = true;
  bool purposes_agree = true;
  bool some_have_joined = false;
  bool declined = false;
  std::optional<std::string> other_writes;
  std::set<UnitId> retired;
  std::vector<Message> payloads;
};

void Coordinator::perform() {
  for (const Action action : std::exchange(actions_, {})) {
    host_->perform(action);
  }
}

std::optional<std::string> Coordinator::require(Event event) {
  while (!scheduler_.request(event, actions_)) {
    perform();
    if (Vote result = vote(event, 0, {}, /*proposes=*/false);
        result.other_writes || result.retired.contains(event.unit)) {
      return std::move(result.other_writes);
    }
  }
  perform();
  return std::nullopt;
}

Coordinator::Outcome Coordinator::meet(const std::string& purpose, const Message& payload,
                                       bool proposes) {
  while (true) {
    scheduler_.play_out(actions_);
    perform();
    Vote result = vote(std::nullopt, stable_hash(purpose), payload, proposes);
    if (result.other_writes || result.declined) {
      return {.disagreement = std::move(result.other_writes), .declined = result.declined};
    }
    if (!result.all_meet) {
      continue;
    }
    if (result.purposes_agree) {
      return {.payloads = std::move(result.payloads)};
    }
    if (result.some_have_joined) {
      return {.summons = true};
    }
    const std::vector<std::string> purposes = control_.exchange_text(purpose);
    return {.disagreement =
                describe_disagreement(purposes, control_.exchange_text(host_->whereabouts()))};
  }
}

void Coordinator::release_all(bool end_of_backward) {
  residency().release_all(actions_, end_of_backward);
  perform();
  may_hold_copies_ = !residency().empty();
}

// The smallest camp is the likeliest to have made a call of its own, and the others may then find
// that it comes to theirs. But ranks that all ask for rows may just do so in different orders, as
// when they save an optimizer, and then none must get ahead.
bool Coordinator::decline(const std::vector<Message>& messages, const Vote& vote) {
  std::map<std::int64_t, std::pair<int, int>> camps;  // By purpose: their size and first rank.
  bool all_ask = true;
  for (int rank = 0; rank < std::ssize(messages); ++rank) {
    const bool proposes = messages[rank][kProposes] != 0;
    all_ask &= proposes && !vote.payloads[rank].empty();
    if (proposes) {
      ++camps.try_emplace(messages[rank][kPurpose], 0, rank).first->second.first;
    }
  }
  const std::pair<int, int> smallest = std::ranges::min(std::views::values(camps));
  const Message& own = messages[control_.rank()];
  bool is_declined = false;
  for (const auto& [purpose, camp] : camps) {
    const bool is_own = own[kProposes] != 0 && own[kPurpose] == purpose;
    if (const Message& request = vote.payloads[camp.second]; all_ask || camp == smallest) {
      is_declined |= is_own;
      if (!request.empty()) {
        host_->serve(request, is_own);
      }
    }
  }
  return is_declined;
}

Coordinator::Vote Coordinator::vote(std::optional<Event> want, std::uint64_t purpose,
                                    const Message& payload, bool proposes) {
  ++votes_;
  const auto [writes, factors] = host_->digest_writes(/*meets=*/!want);
  Message own{want ? want->encode() : kNoWant,
              static_cast<std::int64_t>(scheduler_.ballot(want).trace_hash),
              static_cast<std::int64_t>(host_->mode()),
              static_cast<std::int64_t>(purpose),
              proposes ? 1 : 0,
              static_cast<std::int64_t>(writes),
              static_cast<std::int64_t>(factors),
              std::ssize(dropped_)};
  own.insert(own.end(), dropped_.begin(), dropped_.end());
  own.insert(own.end(), payload.begin(), payload.end());
  dropped_.clear();

  static const auto joined = static_cast<std::int64_t>(stable_hash(std::string_view(kJoined)));
  Vote result;
  std::vector<Ballot> ballots;
  const std::vector<Message> messages = [&] {
    const Tracer::Span span(*tracer_, Tracer::Activity::Vote);
    return control_.exchange(own);
  }();
  for (const Message& message : messages) {
    const bool wants = message[kWant] != kNoWant;
    ballots.push_back({.want = wants ? std::optional(Event::decode(message[kWant])) : std::nullopt,
                       .trace_hash = static_cast<std::uint64_t>(message[kTraceHash]),
                       .mode = static_cast<std::uint64_t>(message[kMode])});
    result.all_meet &= !wants;
    result.purposes_agree &= message[kPurpose] == own[kPurpose];
    result.some_have_joined |= message[kPurpose] == joined;
    const auto end_of_dropped = message.begin() + kHeaderWords + message[kDroppedWords];
    for (auto unit = message.begin() + kHeaderWords; unit != end_of_dropped; ++unit) {
      if (host_->note_dropped(static_cast<UnitId>(*unit))) {
        result.retired.insert(static_cast<UnitId>(*unit));
      }
    }
    result.payloads.emplace_back(end_of_dropped, message.end());
  }

  for (const UnitId unit : result.retired) {
    scheduler_.remove_unit(unit, actions_);
    perform();
    host_->retire(unit);
  }
  const auto differs_in = [&](Word word) {
    return std::ranges::any_of(messages, [&](const Message& m) { return m[word] != own[word]; });
  };
  // The others may have gone on to their optimizer's step, so this is no time to compare writes.
  if ((proposes || differs_in(kProposes)) && differs_in(kPurpose)) {
    result.all_meet = false;
    result.declined = decline(messages, result);
    return result;
  }
  // Ranks that meet for different purposes are told of that instead.
  const bool differ = differs_in(kWrites) || (result.all_meet && differs_in(kFactors));
  if (!result.all_meet || result.purposes_agree) {
    result.other_writes = host_->settle_writes(differ, result.all_meet);
  }
  for (Ballot& ballot : ballots) {
    if (ballot.want && (result.other_writes || result.retired.contains(ballot.want->unit))) {
      ballot.want.reset();
    }
  }
  may_hold_copies_ |=
      !scheduler_.tally(ballots, [this](const Trace& t) { return exchange_traces(t); });
  return result;
}

std::vector<Trace> Coordinator::exchange_traces(const Trace& own) {
  Message words(own.size());
  std::ranges::transform(own, words.begin(), &Event::encode);
  std::vector<Trace> traces;
  for (const Message& message : control_.exchange(words)) {
    std::ranges::transform(message, traces.emplace_back(message.size()).begin(), &Event::decode);
  }
  return traces;
}

}  // namespace fsdp::detail

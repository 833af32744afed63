#include "schedule/scheduler.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "support/hash.h"

namespace fsdp::detail {
namespace {

constexpr std::uint64_t kOverflowed = 0;

std::uint64_t hash_of(const EventLog& events) {
  std::vector<std::int64_t> words(events.size());
  std::ranges::transform(events, words.begin(), &Event::encode);
  return stable_hash(words);
}

bool is_inference(Event event) {
  return event.need == Need::Infer || event.need == Need::Reshard;
}

}  // namespace

void Scheduler::remove_unit(UnitId unit, Actions& actions) {
  residency_.remove(unit, actions);
  book_ = {};
  recording_.reset();
  last_use_.reset();
}

bool Scheduler::request(Event event, Actions& actions) {
  if (repeats(event)) {
    return true;
  }
  if (const std::size_t position = route_->find(event, cursor_); position != Route::kNever) {
    while (cursor_ <= position) {
      step(actions);
    }
  } else {
    const bool resident = residency_.contains(event.unit);
    const bool holds_already = event.is_use() ? resident : event.need == Need::Reshard && !resident;
    if (!holds_already) {
      play_out(actions);
      return false;
    }
  }
  record(event);
  return true;
}

void Scheduler::play_out(Actions& actions) {
  last_use_.reset();
  while (cursor_ < route_->events().size()) {
    step(actions);
  }
}

void Scheduler::step(Actions& actions) {
  const Event event = route_->events()[cursor_];
  if (event.is_use()) {
    residency_.use(*route_, cursor_, actions);
  } else if (event.need == Need::Reshard) {
    residency_.release(event.unit, actions);
  } else {
    residency_.finish(*route_, cursor_, actions);
    actions.push_back(
        {.kind = event.need == Need::Reduce ? Action::Kind::Reduce : Action::Kind::Scatter,
         .unit = event.unit});
  }
  ++cursor_;
  if (recording_) {
    ++recording_->steps;
    if (event.is_use()) {
      recording_->walked.insert(event.unit);
    }
  }
}

void Scheduler::record(Event event) {
  last_use_ = event.is_use() ? std::optional(event) : std::nullopt;
  if (recording_ && recording_->log.size() <= max_events()) {
    recording_->log.push_back(event);
    recording_->log_hash = hash_together(recording_->log_hash, event.encode());
  }
}

Ballot Scheduler::ballot(std::optional<Event> want) const {
  if (!recording_ || recording_->log.size() > max_events()) {
    return {.want = want, .log_hash = kOverflowed};
  }
  return {.want = want, .log_hash = recording_->log_hash};
}

bool Scheduler::tally(std::span<const Ballot> ballots, const ExchangeLogs& exchange) {
  EventLog wants;
  std::set<std::uint64_t> modes;
  for (const Ballot& ballot : ballots) {
    modes.insert(ballot.mode);
    if (ballot.want && std::ranges::find(wants, *ballot.want) == wants.end()) {
      wants.push_back(*ballot.want);
    }
  }
  std::ranges::sort(wants);
  const std::uint64_t opening = stable_hash(std::array{hash_of(wants), stable_hash(modes)});

  if (recording_ && recording_->steps > max_events()) {
    recording_.reset();
  }
  if (recording_ && (wants.empty() || starts_anew(*recording_, wants, opening))) {
    cut(ballots, exchange);
  }
  const auto predicted = recording_ || wants.empty() ? nullptr : open(wants, opening);
  route_ = predicted ? predicted : std::make_shared<const Route>(wants);
  cursor_ = 0;
  residency_.follow(*route_);
  return wants.empty();
}

// Inference has no end of backward to cut it. It is over when it comes round to a unit again, or
// when something else begins.
bool Scheduler::starts_anew(const Recording& recording, const EventLog& wants,
                            std::uint64_t opening) const {
  const auto ends_it = [&](Event want) {
    return !is_inference(want) || (want.is_use() && recording.walked.contains(want.unit));
  };
  return recording.inference &&
         (std::ranges::any_of(wants, ends_it) || book_.predict(opening) != nullptr);
}

void Scheduler::cut(std::span<const Ballot> ballots, const ExchangeLogs& exchange) {
  const std::optional<Recording> recording = std::exchange(recording_, std::nullopt);
  std::set<std::uint64_t> hashes;
  for (const Ballot& ballot : ballots) {
    hashes.insert(ballot.log_hash);
  }
  if (!recording || hashes.contains(kOverflowed)) {
    return;
  }
  const std::uint64_t fingerprint = stable_hash(hashes);
  if (!book_.has(fingerprint)) {
    EventLog events = hashes.size() == 1 ? recording->log : merge_logs(exchange(recording->log));
    if (events.size() > max_events()) {
      return;
    }
    book_.add(fingerprint, std::move(events));
  }
  book_.note(recording->opening, fingerprint);
}

// Starts a recording, and returns the route to expect if one is known that serves every want.
std::shared_ptr<const Route> Scheduler::open(const EventLog& wants, std::uint64_t opening) {
  recording_ = Recording{.opening = opening, .inference = std::ranges::all_of(wants, is_inference)};
  auto route = book_.predict(opening);
  const auto is_served = [&](Event want) { return route->find(want, 0) != Route::kNever; };
  return route && std::ranges::all_of(wants, is_served) ? route : nullptr;
}

}  // namespace fsdp::detail

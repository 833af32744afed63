#include "schedule/residency.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace fsdp::detail {
namespace {

// How many coming uses of other units a use looks at for something to prefetch. How many it does
// prefetch depends on the room: see `Residency::room`.
constexpr int kLookahead = 2;

// A unit is small beside one of this many times its size.
constexpr std::int64_t kSmallRatio = 4;

// The position of the next use of a unit other than those, or kNever.
std::size_t next_other_use(const Route& route, std::size_t from, UnitId first, UnitId second) {
  const EventLog& events = route.events();
  for (std::size_t next = from; next < events.size(); ++next) {
    if (events[next].is_use() && events[next].unit != first && events[next].unit != second) {
      return next;
    }
  }
  return Route::kNever;
}

}  // namespace

void Residency::add(UnitId unit, UnitPlan plan) {
  plans_[unit] = std::move(plan);
}

void Residency::remove(UnitId unit, Actions& actions) {
  release(unit, actions);
  plans_.erase(unit);
}

UnitPlan& Residency::plan(UnitId unit) {
  if (contains(unit)) {
    to_refile_.push_back(unit);
  }
  return plans_.at(unit);
}

void Residency::follow(const Route& route) {
  for (const Event event : route.events()) {
    if (event.is_use() && contains(event.unit)) {
      to_refile_.push_back(event.unit);
    }
  }
}

void Residency::admit(UnitId unit, Reason reason) {
  const std::int64_t bytes = plans_.at(unit).bytes;
  resident_[unit] = {.reason = reason, .bytes = bytes, .arrival = ++arrivals_};
  resident_bytes_ += bytes;
  by_arrival_.emplace_hint(by_arrival_.end(), arrivals_, unit);
}

bool Residency::dismiss(UnitId unit) {
  auto entry = resident_.extract(unit);
  if (entry) {
    unfile(entry.mapped());
    resident_bytes_ -= entry.mapped().bytes;
    by_arrival_.erase(entry.mapped().arrival);
  }
  return !entry.empty();
}

void Residency::file(const Route& route, std::size_t position, UnitId unit) {
  Resident& resident = resident_.at(unit);
  unfile(resident);
  resident.next_use = route.next_use(unit, position);
  resident.is_charged = !is_kept(unit, resident) && !is_open_root(route, position, unit);
  charged_bytes_ += resident.is_charged ? resident.bytes : 0;
  if (resident.is_charged && resident.reason != Reason::Listed) {
    evictable_[resident.place_in_line()] = unit;
  }
}

void Residency::unfile(Resident& resident) {
  if (std::exchange(resident.is_charged, false)) {
    charged_bytes_ -= resident.bytes;
    evictable_.erase(resident.place_in_line());
  }
}

// A root that begins the forward and also ends it, as with an embedding and a head, stays in
// between. That doesn't raise the peak, which comes at the end, and a module's call would hold it
// anyway.
bool Residency::is_open_root(const Route& route, std::size_t position, UnitId unit) const {
  if (unit != route.events().front().unit || !plans_.at(unit).has_inner_units) {
    return false;
  }
  const std::size_t next_use = route.next_use(unit, position);
  return next_use != Route::kNever && next_use <= route.first_backward();
}

std::int64_t Residency::charge(const Route& route, std::size_t position, UnitId unit) const {
  const UnitPlan& plan = plans_.at(unit);
  return plan.reshard_after_forward && !is_open_root(route, position, unit) ? plan.bytes : 0;
}

// Enough for the unit in use and the next. A small unit between two large ones (a norm, a position
// table) doesn't stop the prefetch. Where the next is not known, the one before is the best guess.
std::int64_t Residency::room(const Route& route, std::size_t position) const {
  const EventLog& events = route.events();
  const auto bytes_of = [&](UnitId unit) { return charge(route, position, unit); };
  const UnitId unit = events[position].unit;
  std::int64_t bytes = bytes_of(unit);
  if (const std::size_t next = next_other_use(route, position, unit, unit); next == Route::kNever) {
    bytes += resident_.size() > 1 ? bytes_of(std::next(by_arrival_.rbegin())->second) : 0;
  } else {
    const std::int64_t between = bytes_of(events[next].unit);
    const std::size_t after = next_other_use(route, next, unit, events[next].unit);
    const bool reaches_further =
        after != Route::kNever && events[after].need == events[position].need &&
        kSmallRatio * between <= std::min(bytes, bytes_of(events[after].unit));
    bytes += between + (reaches_further ? bytes_of(events[after].unit) : 0);
  }
  return std::max(budget_, bytes);
}

void Residency::use(const Route& route, std::size_t position, Actions& actions) {
  const Event event = route.events()[position];
  UnitPlan& plan = plans_.at(event.unit);
  const bool backward = event.need == Need::Backward;
  const bool absent = !dismiss(event.unit);
  for (const UnitId unit : to_refile_) {
    if (contains(unit)) {
      file(route, position, unit);
    }
  }
  to_refile_.assign(1, event.unit);
  admit(event.unit, backward ? Reason::Backward : Reason::Forward);
  file(route, position, event.unit);
  make_room(route, position, position, 0, actions);
  if (absent) {
    actions.push_back({.kind = Action::Kind::Gather, .unit = event.unit});
  }
  std::vector<UnitId>& listed = backward ? plan.backward_prefetch : plan.forward_prefetch;
  std::erase_if(listed, [&](UnitId unit) { return !plans_.contains(unit); });
  for (const UnitId unit : listed) {
    if (!contains(unit)) {
      make_room(route, position, position, charge(route, position, unit), actions);
      gather(route, position, unit, Reason::Listed, actions);
    }
  }
  if (listed.empty()) {
    prefetch(route, position, actions);
  }
}

void Residency::gather(const Route& route, std::size_t position, UnitId unit, Reason reason,
                       Actions& actions) {
  admit(unit, reason);
  file(route, position, unit);
  actions.push_back({.kind = Action::Kind::Gather, .unit = unit});
}

// Such a unit stands outside the budget.
bool Residency::is_kept(UnitId unit, const Resident& resident) const {
  const UnitPlan& plan = plans_.at(unit);
  if (resident.reason == Reason::Backward) {
    return !plan.reshard_after_backward ||
           (!plan.reshard_after_forward && resident.next_use != Route::kNever);
  }
  return !plan.reshard_after_forward;
}

void Residency::prefetch(const Route& route, std::size_t position, Actions& actions) {
  const EventLog& events = route.events();
  int seen = 0;
  for (std::size_t next = position + 1; next < events.size() && seen < kLookahead; ++next) {
    const Event event = events[next];
    if (event.need == Need::Reshard) {
      return;
    }
    if (!event.is_use() || event.unit == events[position].unit) {
      continue;
    }
    ++seen;
    if (!contains(event.unit)) {
      if (!make_room(route, position, next, charge(route, position, event.unit), actions)) {
        return;
      }
      gather(route, position, event.unit, Reason::Prefetch, actions);
    }
  }
}

bool Residency::make_room(const Route& route, std::size_t position, std::size_t horizon,
                          std::int64_t bytes, Actions& actions) {
  if (resident_bytes_ + bytes <= budget_) {
    return true;
  }
  std::int64_t excess = charged_bytes_ + bytes - room(route, position);
  std::vector<UnitId> victims;
  for (const auto& [place, unit] : evictable_) {
    if (excess <= 0 || resident_.at(unit).next_use <= horizon) {
      break;
    }
    excess -= resident_.at(unit).bytes;
    victims.push_back(unit);
  }
  if (excess > 0 && horizon > position) {
    return false;
  }
  for (const UnitId unit : victims) {
    release(unit, actions);
  }
  return true;
}

void Residency::finish(const Route& route, std::size_t position, Actions& actions) {
  const UnitId unit = route.events()[position].unit;
  if (plans_.at(unit).reshard_after_backward && route.next_use(unit, position) == Route::kNever &&
      resident_bytes_ > budget_) {
    release(unit, actions);
  }
}

void Residency::release(UnitId unit, Actions& actions) {
  if (dismiss(unit)) {
    actions.push_back({.kind = Action::Kind::Release, .unit = unit});
  }
}

void Residency::release_all(Actions& actions, bool end_of_backward) {
  to_refile_.clear();
  for (const auto& [arrival, unit] : std::map(by_arrival_)) {
    if (end_of_backward && !plans_.at(unit).reshard_after_backward) {
      resident_.at(unit).reason = Reason::Backward;
      to_refile_.push_back(unit);
    } else {
      release(unit, actions);
    }
  }
}

}  // namespace fsdp::detail

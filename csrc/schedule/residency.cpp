#include "schedule/residency.h"

#include <algorithm>
#include <functional>
#include <numeric>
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
  for (auto& [other, plan] : plans_) {
    std::erase(plan.forward_prefetch, unit);
    std::erase(plan.backward_prefetch, unit);
  }
}

bool Residency::contains(UnitId unit) const {
  return std::ranges::find(resident_, unit, &Resident::unit) != resident_.end();
}

std::int64_t Residency::resident_bytes() const {
  const auto plus_bytes = [](std::int64_t sum, Resident resident) { return sum + resident.bytes; };
  return std::accumulate(resident_.begin(), resident_.end(), std::int64_t{0}, plus_bytes);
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
    bytes += resident_.size() > 1 ? bytes_of(resident_[resident_.size() - 2].unit) : 0;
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
  const UnitPlan& plan = plans_.at(event.unit);
  const bool backward = event.need == Need::Backward;
  const bool absent =
      std::erase_if(resident_, [&](Resident r) { return r.unit == event.unit; }) == 0;
  resident_.push_back({.unit = event.unit,
                       .reason = backward ? Reason::Backward : Reason::Forward,
                       .bytes = plan.bytes});
  make_room(route, position, position, 0, actions);
  if (absent) {
    actions.push_back({.kind = Action::Kind::Gather, .unit = event.unit});
  }
  const std::vector<UnitId>& listed = backward ? plan.backward_prefetch : plan.forward_prefetch;
  for (const UnitId unit : listed) {
    if (!contains(unit)) {
      make_room(route, position, position, charge(route, position, unit), actions);
      gather(unit, Reason::Listed, actions);
    }
  }
  if (listed.empty()) {
    prefetch(route, position, actions);
  }
}

void Residency::gather(UnitId unit, Reason reason, Actions& actions) {
  resident_.push_back({.unit = unit, .reason = reason, .bytes = plans_.at(unit).bytes});
  actions.push_back({.kind = Action::Kind::Gather, .unit = unit});
}

// Such a unit stands outside the budget.
bool Residency::is_kept(Resident resident, std::size_t next_use) const {
  const UnitPlan& plan = plans_.at(resident.unit);
  if (resident.reason == Reason::Backward) {
    return !plan.reshard_after_backward ||
           (!plan.reshard_after_forward && next_use != Route::kNever);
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
      gather(event.unit, Reason::Prefetch, actions);
    }
  }
}

bool Residency::make_room(const Route& route, std::size_t position, std::size_t horizon,
                          std::int64_t bytes, Actions& actions) {
  if (resident_bytes() + bytes <= budget_) {
    return true;
  }
  std::int64_t excess = bytes - room(route, position);
  std::vector<std::pair<std::size_t, UnitId>> candidates;
  for (const Resident& resident : resident_) {
    const std::size_t next_use = route.next_use(resident.unit, position);
    if (is_kept(resident, next_use) || is_open_root(route, position, resident.unit)) {
      continue;
    }
    excess += resident.bytes;
    if (next_use > horizon && resident.reason != Reason::Listed) {
      candidates.emplace_back(next_use, resident.unit);
    }
  }
  std::ranges::stable_sort(candidates, std::greater{}, [](const auto& c) { return c.first; });
  std::size_t count = 0;
  for (; excess > 0 && count < candidates.size(); ++count) {
    excess -= plans_.at(candidates[count].second).bytes;
  }
  if (excess > 0 && horizon > position) {
    return false;
  }
  for (std::size_t i = 0; i < count; ++i) {
    release(candidates[i].second, actions);
  }
  return true;
}

void Residency::finish(const Route& route, std::size_t position, Actions& actions) {
  const UnitId unit = route.events()[position].unit;
  if (plans_.at(unit).reshard_after_backward && route.next_use(unit, position) == Route::kNever &&
      resident_bytes() > budget_) {
    release(unit, actions);
  }
}

void Residency::release(UnitId unit, Actions& actions) {
  if (std::erase_if(resident_, [&](Resident r) { return r.unit == unit; }) > 0) {
    actions.push_back({.kind = Action::Kind::Release, .unit = unit});
  }
}

void Residency::release_all(Actions& actions, bool end_of_backward) {
  for (const Resident& resident : std::exchange(resident_, {})) {
    if (end_of_backward && !plans_.at(resident.unit).reshard_after_backward) {
      resident_.push_back(
          {.unit = resident.unit, .reason = Reason::Backward, .bytes = resident.bytes});
    } else {
      actions.push_back({.kind = Action::Kind::Release, .unit = resident.unit});
    }
  }
}

}  // namespace fsdp::detail

#include "schedule/residency.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace fsdp::detail {
namespace {

// How many coming uses of other units a use looks at for something to prefetch.
constexpr int kLookahead = 2;

}  // namespace

void Residency::add(UnitId unit, UnitPlan plan) {
  plans_[unit] = plan;
  update_budget();
}

void Residency::remove(UnitId unit, Actions& actions) {
  release(unit, actions);
  plans_.erase(unit);
  update_budget();
}

// Room for the unit in use and the next, and a quarter more so that a small unit that is shared
// between them (a norm, a position table) doesn't stop the prefetch.
void Residency::update_budget() {
  std::int64_t largest = 0;
  for (const auto& [unit, plan] : plans_) {
    largest = std::max(largest, plan.bytes);
  }
  budget_ = (2 * largest) + (largest / 4);
}

bool Residency::contains(UnitId unit) const {
  return std::ranges::find(resident_, unit, &Resident::unit) != resident_.end();
}

std::int64_t Residency::charge(UnitId unit) const {
  const UnitPlan& plan = plans_.at(unit);
  return plan.reshard_after_forward ? plan.bytes : 0;
}

void Residency::use(const Route& route, std::size_t position, Actions& actions) {
  const Event event = route.events()[position];
  const bool gather =
      std::erase_if(resident_, [&](Resident r) { return r.unit == event.unit; }) == 0;
  resident_.push_back({.unit = event.unit, .used_in_backward = event.need == Need::Backward});
  make_room(route, position, position, 0, actions);
  if (gather) {
    actions.push_back({.kind = Action::Kind::Gather, .unit = event.unit});
  }
  prefetch(route, position, actions);
}

void Residency::prefetch(const Route& route, std::size_t position, Actions& actions) {
  const Trace& events = route.events();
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
      if (!make_room(route, position, next, charge(event.unit), actions)) {
        return;
      }
      resident_.push_back({.unit = event.unit});
      actions.push_back({.kind = Action::Kind::Gather, .unit = event.unit});
    }
  }
}

bool Residency::make_room(const Route& route, std::size_t position, std::size_t horizon,
                          std::int64_t bytes, Actions& actions) {
  std::int64_t excess = bytes - budget_;
  std::vector<std::pair<std::size_t, UnitId>> candidates;
  for (const Resident& resident : resident_) {
    const UnitPlan& plan = plans_.at(resident.unit);
    const std::size_t next_use = route.next_use(resident.unit, position);
    // A unit that is kept after forward stands outside the budget until backward is done with it.
    if (!plan.reshard_after_forward && (!resident.used_in_backward || next_use != Route::kNever)) {
      continue;
    }
    excess += plan.bytes;
    if (next_use > horizon) {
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

void Residency::release(UnitId unit, Actions& actions) {
  if (std::erase_if(resident_, [&](Resident r) { return r.unit == unit; }) > 0) {
    actions.push_back({.kind = Action::Kind::Release, .unit = unit});
  }
}

void Residency::release_all(Actions& actions) {
  for (const Resident& resident : std::exchange(resident_, {})) {
    actions.push_back({.kind = Action::Kind::Release, .unit = resident.unit});
  }
}

}  // namespace fsdp::detail

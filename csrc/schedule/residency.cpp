#include "schedule/residency.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

namespace fsdp::detail {
namespace {

// How many coming uses of other units a use looks at for something to prefetch.
constexpr int kLookahead = 2;

}  // namespace

void Residency::add(UnitId unit, UnitPlan plan) {
  largest_ = std::max(largest_, plan.sets_budget ? plan.bytes : 0);
  plans_[unit] = std::move(plan);
}

void Residency::remove(UnitId unit, Actions& actions) {
  release(unit, actions);
  plans_.erase(unit);
  largest_ = 0;
  for (auto& [other, plan] : plans_) {
    largest_ = std::max(largest_, plan.sets_budget ? plan.bytes : 0);
    std::erase(plan.forward_prefetch, unit);
    std::erase(plan.backward_prefetch, unit);
  }
}

// At least room for the unit in use and the next, and a quarter more, so that a small unit that is
// shared between them (a norm, a position table) doesn't stop the prefetch.
std::int64_t Residency::budget() const {
  return std::max(budget_, (2 * largest_) + (largest_ / 4));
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
      make_room(route, position, position, charge(unit), actions);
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
      gather(event.unit, Reason::Prefetch, actions);
    }
  }
}

bool Residency::make_room(const Route& route, std::size_t position, std::size_t horizon,
                          std::int64_t bytes, Actions& actions) {
  std::int64_t excess = bytes - budget();
  const auto plus_bytes = [](std::int64_t sum, Resident resident) { return sum + resident.bytes; };
  if (std::accumulate(resident_.begin(), resident_.end(), excess, plus_bytes) <= 0) {
    return true;
  }
  std::vector<std::pair<std::size_t, UnitId>> candidates;
  for (const Resident& resident : resident_) {
    const std::size_t next_use = route.next_use(resident.unit, position);
    if (is_kept(resident, next_use)) {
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

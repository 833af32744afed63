#pragma once

#include <fsdp/stats.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <unordered_map>
#include <utility>
#include <vector>

#include "schedule/event.h"
#include "schedule/route.h"

namespace fsdp::detail {

struct UnitPlan {
  std::int64_t bytes = 0;  ///< When gathered.
  bool has_inner_units = false;
  bool reshard_after_forward = true;
  bool reshard_after_backward = true;

  // If not empty, what a use gathers in place of the route's next units.
  std::vector<UnitId> forward_prefetch{};
  std::vector<UnitId> backward_prefetch{};
};

/// Decides which units are resident. It sees only the agreed route, never timing, free memory or
/// one rank's needs, so every rank decides the same.
///
/// Beyond the budget it keeps only the unit in use, the next one, and the root during its forward.
class Residency {
 public:
  void add(UnitId unit, UnitPlan plan);
  void remove(UnitId unit, Actions& actions);

  /// A unit's bytes may be changed only while it is not resident.
  UnitPlan& plan(UnitId unit);
  [[nodiscard]] std::size_t units() const { return plans_.size(); }
  void set_budget(std::int64_t bytes) { budget_ = bytes; }

  [[nodiscard]] bool contains(UnitId unit) const { return resident_.contains(unit); }
  [[nodiscard]] bool empty() const { return resident_.empty(); }

  /// The ranks have walked the last route to its end, and will now walk this one.
  void follow(const Route& route);

  /// Makes the unit that the route uses at `position` resident, and prefetches those after it.
  void use(const Route& route, std::size_t position, Actions& actions);

  /// Before the reduction at `position`, which needs memory: releases its unit, unless that is
  /// still wanted or all fits in the budget.
  void finish(const Route& route, std::size_t position, Actions& actions);

  void release(UnitId unit, Actions& actions);

  /// At the end of backward, the units that are not to be resharded then stay.
  void release_all(Actions& actions, bool end_of_backward = false);

 private:
  // Why a unit is here: its last use, or a prefetch from the route or from a list.
  enum class Reason : std::uint8_t { Forward, Backward, Prefetch, Listed };

  struct Resident {
    Reason reason = Reason::Forward;
    std::int64_t bytes = 0;
    std::int64_t arrival = 0;  // Numbers the uses and prefetches.

    // As of when it was last filed.
    std::size_t next_use = Route::kNever;
    bool is_charged = false;

    // The furthest next use comes first, and among equals the least recently used.
    [[nodiscard]] std::pair<std::size_t, std::int64_t> place_in_line() const {
      return {Route::kNever - next_use, arrival};
    }
  };

  void admit(UnitId unit, Reason reason);
  bool dismiss(UnitId unit);
  void file(const Route& route, std::size_t position, UnitId unit);
  void unfile(Resident& resident);

  // Evicts units whose next use lies after `horizon` until `bytes` more fit in the room. A
  // prefetch that would still not fit evicts nothing and returns false.
  bool make_room(const Route& route, std::size_t position, std::size_t horizon, std::int64_t bytes,
                 Actions& actions);
  void prefetch(const Route& route, std::size_t position, Actions& actions);
  void gather(const Route& route, std::size_t position, UnitId unit, Reason reason,
              Actions& actions);
  [[nodiscard]] bool is_kept(UnitId unit, const Resident& resident) const;
  [[nodiscard]] bool is_open_root(const Route& route, std::size_t position, UnitId unit) const;
  [[nodiscard]] std::int64_t charge(const Route& route, std::size_t position, UnitId unit) const;
  [[nodiscard]] std::int64_t room(const Route& route, std::size_t position) const;

  std::unordered_map<UnitId, UnitPlan> plans_;
  std::unordered_map<UnitId, Resident> resident_;
  std::int64_t resident_bytes_ = 0;

  // These let a use take no longer with thousands of resident units than with a few.
  std::map<std::int64_t, UnitId> by_arrival_;
  std::map<std::pair<std::size_t, std::int64_t>, UnitId> evictable_;
  std::int64_t charged_bytes_ = 0;  // Of the units that count against the budget.
  std::vector<UnitId> to_refile_;   // Their next use or their plan may have changed.

  std::int64_t arrivals_ = 0;
  std::int64_t budget_ = kDefaultResidentBudget;
};

}  // namespace fsdp::detail

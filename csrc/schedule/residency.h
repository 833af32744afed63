#pragma once

#include <fsdp/stats.h>

#include <cstddef>
#include <cstdint>
#include <map>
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
  UnitPlan& plan(UnitId unit) { return plans_.at(unit); }
  void set_budget(std::int64_t bytes) { budget_ = bytes; }

  [[nodiscard]] bool contains(UnitId unit) const;
  [[nodiscard]] bool empty() const { return resident_.empty(); }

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
    UnitId unit = 0;
    Reason reason = Reason::Forward;
    std::int64_t bytes = 0;
  };

  // Evicts units whose next use lies after `horizon` until `bytes` more fit in the room. A
  // prefetch that would still not fit evicts nothing and returns false.
  bool make_room(const Route& route, std::size_t position, std::size_t horizon, std::int64_t bytes,
                 Actions& actions);
  void prefetch(const Route& route, std::size_t position, Actions& actions);
  void gather(UnitId unit, Reason reason, Actions& actions);
  [[nodiscard]] bool is_kept(Resident resident, std::size_t next_use) const;
  [[nodiscard]] bool is_open_root(const Route& route, std::size_t position, UnitId unit) const;
  [[nodiscard]] std::int64_t charge(const Route& route, std::size_t position, UnitId unit) const;
  [[nodiscard]] std::int64_t room(const Route& route, std::size_t position) const;
  [[nodiscard]] std::int64_t resident_bytes() const;

  std::map<UnitId, UnitPlan> plans_;
  std::vector<Resident> resident_;  // Least recently used first.
  std::int64_t budget_ = kDefaultResidentBudget;
};

}  // namespace fsdp::detail

#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include "schedule/event.h"
#include "schedule/route.h"

namespace fsdp::detail {

struct UnitPlan {
  std::int64_t bytes = 0;  ///< When gathered.
  bool reshard_after_forward = true;
};

/// Decides which units are resident. It sees only the agreed route, never timing, free memory or
/// one rank's needs, so every rank decides the same.
class Residency {
 public:
  void add(UnitId unit, UnitPlan plan);
  void remove(UnitId unit, Actions& actions);

  [[nodiscard]] bool contains(UnitId unit) const;

  /// Makes the unit that the route uses at `position` resident, and prefetches those after it.
  void use(const Route& route, std::size_t position, Actions& actions);

  void release(UnitId unit, Actions& actions);
  void release_all(Actions& actions);

 private:
  struct Resident {
    UnitId unit = 0;
    bool used_in_backward = false;
  };

  // Evicts units whose next use lies after `horizon` until `bytes` more fit in the budget. A
  // prefetch that would still not fit evicts nothing and returns false.
  bool make_room(const Route& route, std::size_t position, std::size_t horizon, std::int64_t bytes,
                 Actions& actions);
  void prefetch(const Route& route, std::size_t position, Actions& actions);
  [[nodiscard]] std::int64_t charge(UnitId unit) const;
  void update_budget();

  std::map<UnitId, UnitPlan> plans_;
  std::vector<Resident> resident_;  // Least recently used first.
  std::int64_t budget_ = 0;
};

}  // namespace fsdp::detail

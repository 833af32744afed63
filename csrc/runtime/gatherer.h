#pragma once

#include <cstdint>
#include <memory>
#include <unordered_map>

#include "comm/transport.h"
#include "runtime/memory.h"
#include "runtime/unit.h"

namespace fsdp::detail {

/// Keeps the gathered copies of units. The scheduler says when a copy comes and goes, the same on
/// every rank. This rank alone may keep one longer: *pinned* for an operator, or *held* by
/// `unshard()`. Used under the engine's lock.
class Gatherer {
 public:
  Gatherer(Transport& transport, Memory& memory) : transport_(&transport), memory_(&memory) {}

  // The scheduler's actions.
  void gather(const Unit& unit);
  void release(const Unit& unit);

  /// Makes a resident unit's handles readable on the current stream, until `unpin`.
  void pin(const Unit& unit);
  void unpin(const Unit& unit);

  /// A unit must be pinned when it starts to be held.
  void set_held(const Unit& unit, bool held);
  [[nodiscard]] bool is_held(const Unit& unit) const;

  /// The copy that the unit's handles point into, or null.
  [[nodiscard]] const Buffer* bound(const Unit& unit) const;

  /// Gathers are numbered from 1, the same on every rank.
  [[nodiscard]] std::int64_t count() const { return count_; }
  [[nodiscard]] std::int64_t last_read(const Unit& unit) const;

  /// For a unit that is neither resident nor ever will be again.
  void forget(const Unit& unit);

 private:
  struct Copy;

  struct State {
    std::shared_ptr<Copy> latest;  // What the scheduler counts as resident.
    std::shared_ptr<Copy> bound;
    int pins = 0;
    bool held = false;
    std::int64_t last_read = 0;
  };

  static void unbind_if_idle(const Unit& unit, State& state);
  [[nodiscard]] const State& state_of(const Unit& unit) const;

  Transport* transport_;
  Memory* memory_;
  std::unordered_map<UnitId, State> states_;
  std::int64_t count_ = 0;
};

}  // namespace fsdp::detail

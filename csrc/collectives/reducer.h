#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <vector>

#include "collectives/gradients.h"
#include "collectives/reduction.h"
#include "comm/transport/control.h"
#include "trace/tracer.h"

namespace fsdp::detail {

/// The gradients of all units, and the reductions under way. Used under the engine's lock.
class Reducer {
 public:
  /// `working_on` hears of each unit whose reduction is waited for, in case that fails.
  Reducer(Memory& memory, Tracer& tracer, std::function<void(const Unit&)> working_on)
      : memory_(&memory), tracer_(&tracer), working_on_(std::move(working_on)) {}

  void add(Unit& unit, UnitGradients::MakeGradient make_gradient);
  UnitGradients& of(const Unit& unit) { return units_.at(unit.id()); }

  /// The scheduler's action.
  void reduce(const Unit& unit, bool is_partial);

  /// Finishes the reductions under way. That may issue collectives, so all ranks do it at once.
  void finish_all();

  /// The units whose settings ask for a reduction that has not been issued, last first.
  [[nodiscard]] std::vector<UnitId> unreduced() const;

  /// A message that says which parameters have got a gradient on this rank, and which have hooks.
  [[nodiscard]] Message arrivals() const;

  void begin_pass();

  struct Hooked {
    std::vector<HookedGradient> gradients;
    bool on_any_rank = false;
  };

  /// At the end of a backward pass, with every rank's `arrivals`.
  void note_arrivals(const std::vector<Message>& arrivals);
  /// Then gives each of those parameters its `.grad`. Returns what is left for hooks.
  Hooked publish();

  /// From here on, results are not added to a `.grad`.
  void stop_pass() { in_backward_ = false; }

  /// Throws away all that has not reached a `.grad`.
  void abandon_pass();

  /// Frees the unit's gradients, unless a reduction of it is under way.
  void drop(const Unit& unit);
  void forget(const Unit& unit);

  [[nodiscard]] std::int64_t count() const { return count_; }

 private:
  struct Arrival {
    UnitId unit = 0;
    std::size_t index = 0;
    bool is_hooked = false;
  };

  void advance();
  [[nodiscard]] bool is_in_flight(const Unit& unit, bool only_partial = false) const;

  Memory* memory_;
  Tracer* tracer_;
  std::function<void(const Unit&)> working_on_;
  std::map<UnitId, UnitGradients> units_;
  std::list<Reduction> in_flight_;  // One in each stage at most, which bounds the memory.
  std::vector<Arrival> arrivals_;
  bool in_backward_ = false;
  std::int64_t count_ = 0;
};

}  // namespace fsdp::detail

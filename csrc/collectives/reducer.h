#pragma once

#include <cstdint>
#include <deque>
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

  /// Gives the different messages among the ranks'.
  using Exchange = std::function<std::vector<Message>(const Message& own)>;

  /// The scheduler's action. If all ranks step in backward, they first use `exchange` to learn
  /// whether this is the unit's last reduction.
  void reduce(const Unit& unit, bool is_partial, const Exchange& exchange);

  /// Whether this rank trains a parameter that the ranks have not selected, in that unit or in any.
  [[nodiscard]] bool needs_more(std::optional<UnitId> unit) const;

  /// After a vote. The end of backward narrows the selections again.
  void follow_vote(bool any_needs_more, bool all_step_in_backward);

  /// A unit whose last reduction has ended before backward has, and that has its `.grad`s.
  struct Finished {
    UnitId unit = 0;
    Tensors shards;
    std::vector<HookedGradient> hooked;
  };
  /// In the same order on every rank.
  std::optional<Finished> take_finished();

  /// This rank's backward will bring no more gradients.
  void note_last_gradient() { has_all_gradients_ = true; }

  /// Finishes the reductions under way. That may issue collectives, so all ranks do it at once.
  void finish_all();

  /// The units whose settings ask for a reduction that has not been issued, last first.
  [[nodiscard]] std::vector<UnitId> unreduced() const;

  /// A message that says which parameters have got a gradient on this rank, which have hooks,
  /// and which train.
  [[nodiscard]] Message arrivals() const;

  void begin_pass();

  struct Hooked {
    std::vector<HookedGradient> gradients;
    bool on_any_rank = false;
  };

  /// At the end of a backward pass, with the ranks' `arrivals`.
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

  struct InFlight {
    Reduction reduction;
    std::optional<std::vector<Arrival>> last;  // If it is the unit's last one.
  };

  struct Merged {
    std::vector<Arrival> arrivals;
    std::map<UnitId, std::vector<bool>> trains;  // Or has a gradient, on any rank.
  };

  [[nodiscard]] Merged merge(const std::vector<Message>& messages) const;
  std::optional<std::vector<Arrival>> agree_if_last(const Unit& unit, const Exchange& exchange);
  void finish_early(Unit& unit, const std::vector<Arrival>& arrivals);
  void advance();
  [[nodiscard]] bool is_in_flight(const Unit& unit, bool only_partial = false) const;

  Memory* memory_;
  Tracer* tracer_;
  std::function<void(const Unit&)> working_on_;
  Recycler recycler_;
  std::map<UnitId, UnitGradients> units_;
  std::list<InFlight> in_flight_;  // One in each stage at most, which bounds the memory.
  std::vector<Arrival> arrivals_;
  std::deque<Finished> finished_;
  bool in_backward_ = false;
  bool has_all_gradients_ = false;
  bool all_step_ = false;  // As of the last vote.
  std::int64_t count_ = 0;
};

}  // namespace fsdp::detail

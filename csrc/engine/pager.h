#pragma once

// What an operator needs before it touches a parameter: the gathered unit behind a handle, or a
// shard that no other rank is still gathering. The caller need not hold the engine's lock.

#include <set>

#include "engine/backward/backward_pass.h"

namespace fsdp::detail {

class Pager {
 public:
  Pager(Context& context, UnitRegistry& units, Agreement& agreement, BackwardPass& backward)
      : context_(&context),
        units_(&units),
        gatherer_(&units.gatherer()),
        agreement_(&agreement),
        backward_(&backward) {}

  /// Around an operator on the unit's handles. Returns the gathered copy.
  const Buffer& begin_use(Unit& unit);
  void end_use(Unit& unit);

  /// Before an operator writes to the unit's gathered copy.
  void stop_watching(const Unit& unit);

  /// Around an operator on this rank's rows of a shard or of its gradient.
  void begin_local(bool writes_shard);
  void end_local() { context_->leave_stream(); }

  /// The program gets a plain tensor over a shard's rows. If it writes to that, the next use of the
  /// model gathers again.
  void hand_out(const at::Tensor& rows);

  /// Keeps the unit gathered until `let_go`, the end of a backward or a write.
  void hold(Unit& unit, Gatherer::Holder holder);
  void let_go(const Unit& unit, Gatherer::Holder holder);

  /// After a write, gathers again what `fsdp::call` was holding.
  void resume_calls();

  void reshard(Unit& unit);
  [[nodiscard]] bool is_unsharded(const Unit& unit);

  /// Points the unit's handles into the copy of a `FullParameters` scope, until `take_back`.
  const Buffer& lend(const Unit& unit, Lease full);
  void take_back(Unit& unit);
  [[nodiscard]] bool is_lent(const Unit& unit);
  [[nodiscard]] bool is_any_lent();

 private:
  void follow_local_writes();

  Context* context_;
  UnitRegistry* units_;
  Gatherer* gatherer_;
  Agreement* agreement_;
  BackwardPass* backward_;
  std::set<UnitId> lent_;
};

}  // namespace fsdp::detail

#pragma once

// The units of one engine, from `fully_shard` until every rank has dropped them, with their
// gathered copies and their gradients. It does what the scheduler says, and decides nothing itself.

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "collectives/gatherer.h"
#include "collectives/reducer.h"
#include "engine/local/context.h"
#include "param/unit.h"
#include "schedule/event.h"

namespace fsdp::detail {

/// Used under the engine's lock, except for `drop`, which takes it.
class UnitRegistry {
 public:
  explicit UnitRegistry(Context& context);

  [[nodiscard]] Gatherer& gatherer() { return gatherer_; }
  [[nodiscard]] Reducer& reducer() { return reducer_; }
  [[nodiscard]] const std::map<UnitId, std::shared_ptr<Unit>>& all() const { return units_; }
  /// Null if all ranks have dropped it.
  [[nodiscard]] std::shared_ptr<Unit> find(UnitId id) const;

  /// All ranks call it at one meeting. A unit that is gathered in another form gets its exact
  /// unit.
  std::shared_ptr<Unit> add(std::string type, std::vector<Parameter> parameters,
                            const UnitOptions& options);

  /// Issues a gather or a reduction, or frees a gathered copy.
  void perform(Action action);

  /// That may issue collectives, so all ranks do it at once.
  void finish_reductions();

  /// A digest of the `no_sync`, all-reduce and `StepInBackward` settings, which is the scheduler's
  /// `Ballot::mode`.
  [[nodiscard]] std::uint64_t reduction_mode() { return mode().digest; }
  [[nodiscard]] bool steps_in_backward() { return mode().steps_in_backward; }

  /// This rank's model is gone. The unit stays until it is gone on every rank.
  void drop(Unit& unit) noexcept;
  /// The units that were dropped since the last call, for a vote to tell the others.
  Message take_dropped() { return std::exchange(dropped_, {}); }
  /// A vote says that one more rank has dropped the unit. Returns whether all have.
  bool count_drop(UnitId id);
  /// All ranks have dropped the unit, and it is in no route.
  void remove(UnitId id);

 private:
  struct Mode {
    std::int64_t settings_version = -1;
    std::uint64_t digest = 0;
    bool steps_in_backward = false;
  };

  const Mode& mode();

  Context* context_;
  std::map<UnitId, std::shared_ptr<Unit>> units_;
  UnitId next_id_ = 0;
  Message dropped_;
  Mode mode_;
  Gatherer gatherer_;
  Reducer reducer_;
};

}  // namespace fsdp::detail

// How units leave the engine, and how a rank leaves the job.

#include <exception>

#include "runtime/engine.h"
#include "support/fail.h"

namespace fsdp::detail {

void Engine::drop(Unit& unit) noexcept {
  const ThreadRule::Guest guest;
  const std::scoped_lock lock(mutex_);
  if (!unit.dropped_by) {
    coordinator_.report_dropped(unit.id(), gatherer_.count());
  }
  // Waiting for the unit's collectives must not delay an error on its way out. The next vote frees
  // what is left.
  if (!host().is_failing()) {
    const bool had_thrown = has_thrown_;
    try {
      const Entry entry(*this);
      const std::string before = progress_.doing();  // A tensor may be freed in mid-wait.
      progress_.note("freeing", unit.label());
      communicate([&] {
        gatherer_.drop(unit);
        reducer_.drop(unit);
      });
      progress_.note(before);
    } catch (const std::exception&) {  // The next call reports it.
      has_thrown_ = had_thrown;
    }
  }
  if (failure_) {  // No vote will come, and the gradients of the last pass own the engine.
    reducer_.abandon_pass();
  }
  unit.flat_shard.reset();
  if (!failure_) {  // A failed collective may still write to its buffer.
    memory_.trim();
  }
}

bool Engine::note_dropped(UnitId id, int rank, std::int64_t gathers) {
  const auto found = units_.find(id);
  if (found == units_.end()) {
    return false;
  }
  Unit& unit = *found->second;
  unit.dropped_by = unit.dropped_by.value_or(rank);
  if (gatherer_.last_read(unit) > gathers) {
    forgery_ = fmt::format(
        "this rank computed with {} after rank {} had destroyed its part of it. Keep the model "
        "alive on every rank while any rank uses it.",
        unit.label(), rank);
  }
  return true;
}

void Engine::retire(UnitId id) {
  const Unit& unit = *units_.at(id);
  gatherer_.forget(unit);
  perform_hooked([&] { reducer_.forget(unit); });
  units_.erase(id);
  memory_.trim();
}

bool Engine::leave() noexcept {
  const ThreadRule::Guest guest;
  try {
    const Entry entry(*this);
    abandon_failed_backward();
    progress_.watch()->note_finished();
    meet("exiting");
    await_all_but(0);
    release_copies(Occasion::Reset);
    progress_.watch()->dismiss();
    return true;
  } catch (const std::exception&) {
    return false;  // The ranks that had more to do report why.
  }
}

}  // namespace fsdp::detail

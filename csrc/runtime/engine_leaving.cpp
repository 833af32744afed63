// How units leave the engine, and how a rank leaves the job.

#include <exception>
#include <utility>

#include "runtime/engine.h"

namespace fsdp::detail {

void Engine::drop(Unit& unit) noexcept {
  const ThreadRule::Guest guest;
  const std::scoped_lock lock(mutex_);
  for (Unit* const each : {&unit, &unit.exact()}) {
    if (!std::exchange(each->is_dropped, true)) {
      coordinator_.report_dropped(each->id());
    }
  }
  // Waiting for the unit's collectives must not delay an error on its way out. A later vote frees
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
    unit.flat_shard = unit.exact().flat_shard = nullptr;
  } else {  // A failed collective may still write to its buffer.
    memory_.trim();
  }
}

bool Engine::note_dropped(UnitId id) {
  return ++units_.at(id)->drops == size();
}

void Engine::retire(UnitId id) {
  Unit& unit = *units_.at(id);
  unit.flat_shard.reset();  // A copy of a gradient may keep the rest.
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

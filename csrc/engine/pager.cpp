#include "engine/pager.h"

#include <utility>

#include "compat/autograd.h"
#include "support/fail.h"

namespace fsdp::detail {
namespace {

constexpr const char* kWritingShards = "writing to its shards";

}  // namespace

const Buffer& Pager::begin_use(Unit& unit) {
  const Need need = backward_->kind_of_use();
  const BackwardPass::Entry entry(*backward_, /*trains=*/need == Need::Forward);
  agreement_->check_raw_writes(/*waits=*/false);
  follow_local_writes();
  if (need == Need::Backward && !backward_->is_under_way() && compat::accumulates_everywhere()) {
    backward_->begin();  // Even if this rank gets no gradient, another may.
  }
  // Any gathered copy may be older than the last replay of a graph, unless it is this step's.
  if (context_->has_been_captured() && !agreement_->coordinator().replay() &&
      need != Need::Backward && !gatherer_->is_held(unit)) {
    agreement_->require(unit, Need::Reshard);
  }
  // Most operators use the unit that the one before them did.
  if (const Buffer* const buffer = gatherer_->bound(unit);
      buffer != nullptr && agreement_->coordinator().repeats({.need = need, .unit = unit.id()})) {
    gatherer_->pin(unit);  // It is bound, so there is nothing to wait for.
    return *buffer;
  }
  const std::int64_t gathers_before = gatherer_->count();
  if (!gatherer_->is_held(unit)) {
    agreement_->require(unit, need);
  }
  const bool is_new = gatherer_->bound(unit) == nullptr;
  if (is_new) {
    // Backward checks each parameter when its gradient comes.
    for (std::size_t index = 0; index < unit.size() && need != Need::Backward; ++index) {
      check_attached(unit, index, context_->rank());
    }
    context_->progress().note("gathering", unit.label());
  }
  context_->communicate([&] { gatherer_->pin(unit); });
  if (is_new) {
    context_->tracer().note_prefetch(gatherer_->number_of(unit) <= gathers_before);
  }
  context_->tracer().note_use(need == Need::Backward ? "backward" : "forward", unit.label());
  context_->progress().note(need == Need::Backward ? "running the backward of" : "computing with",
                            unit.label());
  return *gatherer_->bound(unit);
}

void Pager::end_use(Unit& unit) {
  const std::scoped_lock lock(context_->mutex());
  context_->memory().streams().leave();
  gatherer_->unpin(unit);
}

void Pager::stop_watching(const Unit& unit) {
  const std::scoped_lock lock(context_->mutex());
  gatherer_->stop_watching(unit);
}

void Pager::begin_local(bool writes_shard) {
  // An optimizer comes here several times a parameter, and mostly needs none of an `Entry`'s modes.
  const std::scoped_lock lock(context_->mutex());
  context_->admit(/*trains=*/false);
  const Coordinator& coordinator = agreement_->coordinator();
  if (writes_shard) {
    agreement_->writes().note_change();
  }
  if (agreement_->is_stepping() ||
      (!backward_->is_under_way() &&
       (!writes_shard || (lent_.empty() && !coordinator.may_hold_copies())))) {
    return;
  }
  const BackwardPass::Entry entry(*backward_);
  if (writes_shard && !lent_.empty()) {
    fail_on(context_->rank(),
            "a shard is written inside a FullParameters scope, whose copy would miss the write. "
            "End the scope first.");
  }
  // Otherwise a peer could still gather, and get some rows from before the write and some from
  // after.
  if (writes_shard && coordinator.may_hold_copies()) {
    agreement_->meet(kWritingShards);
    agreement_->release_copies(Agreement::Occasion::Write);
  }
}

void Pager::hand_out(const at::Tensor& rows) {
  const Context::Lock lock(*context_);
  agreement_->writes().hand_out(rows, agreement_->coordinator().may_hold_copies());
  context_->communicate([&] { context_->memory().streams().finish_uploads(); });
}

// After a write through a local tensor, the gathered copies are out of date. A write through its
// raw pointer can't be seen, but every rank must make it. So if all ranks have taken a local
// tensor, we assume a write, and if only some have, a read.
void Pager::follow_local_writes() {
  using LocalWrite = ShardWrites::LocalWrite;
  if (!agreement_->coordinator().may_hold_copies() || !lent_.empty()) {
    return;
  }
  const LocalWrite write = agreement_->writes().take_local_write();
  if (write == LocalWrite::Seen) {
    agreement_->meet(kWritingShards);
  } else if (write == LocalWrite::None || !agreement_->propose(kWritingShards)) {
    return;
  }
  agreement_->release_copies(Agreement::Occasion::Write);
  resume_calls();
}

void Pager::hold(Unit& unit, Gatherer::Holder holder) {
  const std::scoped_lock lock(context_->mutex());
  for (std::size_t index = 0; index < unit.size(); ++index) {
    unit.primary().require_values(index);
  }
  begin_use(unit);
  gatherer_->hold(unit, holder);
  end_use(unit);
}

void Pager::let_go(const Unit& unit, Gatherer::Holder holder) {
  const std::scoped_lock lock(context_->mutex());
  end_local();  // Kernels that read raw pointers passed no trap.
  gatherer_->let_go(unit, holder);
}

void Pager::resume_calls() {
  const std::scoped_lock lock(context_->mutex());
  for (const UnitId id : gatherer_->take_interrupted()) {
    if (const std::shared_ptr<Unit> unit = units_->find(id); unit && !unit->is_dropped) {
      hold(*unit, Gatherer::Holder::Call);
    }
  }
}

void Pager::reshard(Unit& unit) {
  const BackwardPass::Entry entry(*backward_);
  let_go(unit, Gatherer::Holder::Unshard);
  agreement_->require(unit, Need::Reshard);
}

bool Pager::is_unsharded(const Unit& unit) {
  const std::scoped_lock lock(context_->mutex());
  return gatherer_->bound(unit) != nullptr;
}

const Buffer& Pager::lend(const Unit& unit, Lease full) {
  const std::scoped_lock lock(context_->mutex());
  gatherer_->pin_to(unit, std::move(full));
  lent_.insert(unit.id());
  return *gatherer_->bound(unit);
}

void Pager::take_back(Unit& unit) {
  const std::scoped_lock lock(context_->mutex());
  lent_.erase(unit.id());
  gatherer_->let_go(unit, Gatherer::Holder::Unshard);
  end_use(unit);
}

bool Pager::is_lent(const Unit& unit) {
  const std::scoped_lock lock(context_->mutex());
  return lent_.contains(unit.exact_unit ? unit.exact_unit->id() : unit.id());
}

bool Pager::is_any_lent() {
  const std::scoped_lock lock(context_->mutex());
  return !lent_.empty();
}

}  // namespace fsdp::detail

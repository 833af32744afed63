#include "runtime/engine.h"

#include <c10/core/GradMode.h>

#include <exception>
#include <utility>

#include "compat/autograd.h"
#include "runtime/managed.h"
#include "runtime/shard_ops/saving.h"
#include "support/fail.h"

namespace fsdp::detail {

// Hooks on parameters run in the task of a pass that has ended, and start no other.
Need Engine::kind_of_use() const {
  if (const int task = compat::graph_task_id(); task != compat::kNoGraphTask) {
    return task == ended_task_ ? Need::Infer : Need::Backward;
  }
  return c10::GradMode::is_enabled() ? Need::Forward : Need::Infer;
}

Engine::Engine(const Connection& connection)
    : progress_(connection),
      tracer_(connection.trace, connection.group ? connection.group->getRank() : 0),
      groups_(connection, *progress_.watch()),
      memory_(connection),
      gatherer_(memory_, tracer_),
      reducer_(
          memory_, tracer_,
          [this](const Unit& unit) { progress_.note("reducing the gradients of", unit.label()); }),
      coordinator_(*this, tracer_, ControlChannel(connection.control, progress_.watch())),
      joining_(*this, coordinator_.control().sibling(kControlTag)) {}

Engine::~Engine() {
  const ThreadRule::Guest guest;
  try {
    const Entry entry(*this);
    await_all_but(0);
    synchronize();  // An NCCL group that goes with the engine would abort what is under way.
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): nobody is left to tell.
  }
}

Engine::Entry::Entry(Engine& engine, bool trains) : lock_(engine.mutex_) {
  engine.check_entry(trains);
}

void Engine::check_entry(bool trains) {
  if (failure_ || groups_.are_aborted()) {
    give_up(CommError("NCCL was aborted"));  // An earlier failure stands.
  }
  if (performing_) {
    throw UsageError("a comm hook may communicate only through its bucket, and not use the model");
  }
  if (memory_.is_out_of_reach()) {
    fail_on(rank(),
            "a sharded model was used in a forked child, but its memory is the parent's. Give the "
            "child a plain copy, made with fsdp::refresh_copy.");
  }
  if (memory_.ledger().order.is_capturing()) {
    fail_on(rank(),
            "a sharded model or its world was used during the capture of a CUDA graph. The ranks "
            "agree on the host what to gather, and where, so a replay would read memory that is no "
            "longer the model's. Capture only code that uses no sharded parameter or gradient.");
  }
  threads_.admit(rank(), trains);
  end_saving();
  memory_.ledger().order.enter();
}

void Engine::move_to_this_thread() {
  const std::scoped_lock lock(mutex_);
  threads_.make_this_thread_the_owner();
}

bool Engine::is_owned_by_this_thread() {
  const std::scoped_lock lock(mutex_);
  return threads_.is_the_owner();
}

// NOLINTNEXTLINE(misc-no-recursion): once, after a write through a local tensor.
const Buffer& Engine::begin_use(Unit& unit) {
  const Need need = kind_of_use();
  const Entry entry(*this, /*trains=*/need == Need::Forward);
  abandon_failed_backward();
  check_raw_writes(/*waits=*/false, /*open=*/false);
  follow_local_writes();
  if (need == Need::Backward && compat::accumulates_everywhere()) {
    begin_backward();  // Even if this rank gets no gradient, another may.
  }
  // Most operators use the unit that the one before them did.
  if (const Buffer* const buffer = gatherer_.bound(unit);
      buffer != nullptr && coordinator_.repeats({.need = need, .unit = unit.id()})) {
    communicate([&] { gatherer_.pin(unit); });
    return *buffer;
  }
  const std::int64_t gathers_before = gatherer_.count();
  if (!gatherer_.is_held(unit)) {
    require(unit, need);
  }
  const bool is_new = gatherer_.bound(unit) == nullptr;
  if (is_new) {
    for (std::size_t index = 0; index < unit.size(); ++index) {
      check_attached(unit, index, rank());
    }
    progress_.note("gathering", unit.label());
  }
  communicate([&] { gatherer_.pin(unit); });
  if (is_new) {
    tracer_.note_prefetch(gatherer_.number_of(unit) <= gathers_before);
  }
  tracer_.note_use(need == Need::Backward ? "backward" : "forward", unit.label());
  progress_.note(need == Need::Backward ? "running the backward of" : "computing with",
                 unit.label());
  return *gatherer_.bound(unit);
}

void Engine::end_use(Unit& unit) {
  const std::scoped_lock lock(mutex_);
  memory_.ledger().order.leave();
  gatherer_.unpin(unit);
}

void Engine::begin_local(bool writes_shard) {
  // An optimizer comes here several times a parameter, and mostly needs none of an `Entry`'s modes.
  const std::scoped_lock lock(mutex_);
  check_entry(/*trains=*/false);
  epoch_ += writes_shard ? 1 : 0;
  if (!pass_ && (!writes_shard || (lent_.empty() && !coordinator_.may_hold_copies()))) {
    return;
  }
  const compat::PlainScope scope;
  abandon_failed_backward();
  if (writes_shard && !lent_.empty()) {
    fail_on(rank(),
            "a shard is written inside a FullParameters scope, whose copy would miss the write. "
            "End the scope first.");
  }
  // Otherwise a peer could still gather, and get some rows from before the write and some from
  // after.
  if (writes_shard && coordinator_.may_hold_copies()) {
    meet(kWritingShards);
    release_copies(Occasion::Write);
  }
}

void Engine::end_local() {
  memory_.ledger().order.leave();
}

void Engine::await(Deferred& deferred) {
  const ThreadRule::Guest guest;
  const Entry entry(*this);
  progress_.note("waiting for a collective");
  communicate([&] { deferred.pending.wait(); });
  deferred.inputs.clear();
  std::erase_if(deferred_, [&](const auto& each) { return each.get() == &deferred; });
}

void Engine::await_all_but(std::size_t count) {
  while (deferred_.size() > count) {
    await(*std::shared_ptr(deferred_.front()));
  }
}

void Engine::synchronize() {
  communicate([&] { Mark(memory_.ledger().order.current()).wait_on_host(); });
}

// NOLINTNEXTLINE(misc-no-recursion): once, after a write through a local tensor.
void Engine::hold(Unit& unit, Gatherer::Holder holder) {
  const std::scoped_lock lock(mutex_);
  for (std::size_t index = 0; index < unit.size(); ++index) {
    unit.primary().require_values(index);
  }
  begin_use(unit);
  gatherer_.hold(unit, holder);
  end_use(unit);
}

void Engine::let_go(const Unit& unit, Gatherer::Holder holder) {
  const std::scoped_lock lock(mutex_);
  end_local();  // Kernels that read raw pointers passed no trap.
  gatherer_.let_go(unit, holder);
}

// NOLINTNEXTLINE(misc-no-recursion): once, after a write through a local tensor.
void Engine::resume_calls() {
  const std::scoped_lock lock(mutex_);
  for (const UnitId id : gatherer_.take_interrupted()) {
    if (const auto found = units_.find(id); found != units_.end() && !found->second->is_dropped) {
      hold(*found->second, Gatherer::Holder::Call);
    }
  }
}

void Engine::reshard(Unit& unit) {
  const Entry entry(*this);
  abandon_failed_backward();
  let_go(unit, Gatherer::Holder::Unshard);
  require(unit, Need::Reshard);
}

bool Engine::is_lent(const Unit& unit) {
  const std::scoped_lock lock(mutex_);
  return lent_.contains(unit.twin ? unit.twin->id() : unit.id());
}

bool Engine::is_unsharded(const Unit& unit) {
  const std::scoped_lock lock(mutex_);
  return gatherer_.bound(unit) != nullptr;
}

void Engine::require(Unit& unit, Need need) {
  progress_.note_unit(unit.label(), /*trains=*/need == Need::Forward);
  progress_.note(need == Need::Reduce || need == Need::Scatter ? "asking the others to reduce"
                                                               : "asking the others for",
                 unit.label());
  if (const auto complaint =
          communicate([&] { return coordinator_.require({.need = need, .unit = unit.id()}); })) {
    perform_hooked([&] { reducer_.land(); });
    start_again(*complaint);
  }
}

// NOLINTNEXTLINE(misc-no-recursion): see `Joining::catch_up`.
std::vector<Message> Engine::meet(const std::string& purpose, const Message& payload,
                                  Summons summons) {
  // At the end of backward the host must not wait for work that it has only just queued.
  const bool may_wait = summons != Summons::FinishBackward;
  check_raw_writes(/*waits=*/may_wait, /*open=*/may_wait);
  joining_.catch_up(purpose);
  while (true) {
    Coordinator::Outcome outcome = attend(purpose, payload);
    if (!outcome.summons) {
      ++meetings_;
      return std::move(outcome.payloads);
    }
    joining_.confer(summons, purpose, payload);
  }
}

Coordinator::Outcome Engine::attend(const std::string& purpose, const Message& payload,
                                    bool proposes) {
  progress_.note(std::string_view(purpose).substr(0, purpose.find('\n')));
  auto outcome = communicate([&] { return coordinator_.meet(purpose, payload, proposes); });
  perform_hooked([&] { reducer_.land(); });
  if (!outcome.declined) {
    graphs_.forget_uses();
  }
  if (outcome.disagreement && joining_.is_open()) {
    start_again(
        *outcome.disagreement +
        "\nA rank at the end of fsdp::join answers such calls by running the step callback, "
        "so all that the loop makes must be in that.");
  }
  if (outcome.disagreement) {
    const bool uneven = outcome.disagreement->find(" is finishing backward") != std::string::npos &&
                        outcome.disagreement->starts_with("the ranks are out of step");
    start_again(*outcome.disagreement +
                (uneven ? "\nNo rank may skip a backward. For different numbers of batches, use "
                          "fsdp::join."
                        : ""));
  }
  return outcome;
}

void Engine::start_again(const std::string& complaint) {
  pass_.reset();
  reducer_.abandon_pass();
  graphs_.finish();
  write_log_.clear(/*all_meet=*/true);
  release_copies(Occasion::Reset);
  fail_on(rank(), "{}", complaint);
}

void Engine::release_copies(Occasion occasion) {
  rewrites_ += occasion == Occasion::Write ? 1 : 0;
  ++epoch_;
  may_write_locally_ = false;
  communicate([&] {
    coordinator_.release_all(occasion == Occasion::EndOfBackward);
    memory_.ledger().order.finish_uploads();
  });
  if (!coordinator_.may_hold_copies()) {
    followed_writes_ = local_writes_.current_version();
  }
  for (const auto& [id, unit] : units_) {
    gatherer_.expire(*unit, occasion == Occasion::Write);
  }
}

void Engine::perform_hooked(const std::function<void()>& work) {
  const std::string before = progress_.doing();
  performing_ = true;
  communicate(work);  // If it throws, the engine is never entered again.
  performing_ = false;
  progress_.note(before);
}

void Engine::perform(Action action) {
  const Unit& unit = *units_.at(action.unit);
  perform_hooked([&] {
    progress_.note("gathering", unit.label());
    if (action.kind == Action::Kind::Gather) {
      gatherer_.gather(unit);
    } else if (action.kind == Action::Kind::Release) {
      gatherer_.release(unit);
    } else {
      // A route from before a hook was registered may still list the first half alone.
      reducer_.reduce(unit,
                      /*put_off=*/action.kind == Action::Kind::Scatter && !unit.settings.hook);
    }
  });
}

void Engine::give_up(const std::exception& error) {
  if (!failure_) {
    failure_ = fmt::format("libfsdp, rank {}: failed while {}: {}", rank(), progress_.describe(),
                           coordinator_.control().explain(error));
  }
  has_thrown_ = true;
  throw CommError(*failure_);
}

}  // namespace fsdp::detail

#include "engine/joining.h"

#include <utility>

#include "support/fail.h"

namespace fsdp::detail {
namespace {

void run_callback(Engine& engine, const std::function<void()>& step) {
  Agreement& agreement = engine.agreement();
  const std::int64_t meetings_before = agreement.meetings();
  step();
  const Context::Lock lock(engine.context());
  if (const auto all_reduce = agreement.join().take_unanswered()) {
    agreement.answer_all_reduce(*all_reduce);
  } else if (agreement.meetings() == meetings_before) {
    agreement.meet("at the end of fsdp::join, whose step callback makes no such call");
  }
}

// Takes part in the active ranks' next meeting. Returns the program's code that is left to run
// outside the lock, or nothing once all ranks have joined.
std::function<void()> answer_next_meeting(Engine& engine, const std::function<void()>& step) {
  const BackwardPass::Entry entry(engine.backward());
  Agreement& agreement = engine.agreement();
  const JoinStatus lead = agreement.wait_for_active_ranks();
  Reducer::Hooked hooked;
  if (lead.kind == MeetingKind::Joined) {
    return nullptr;
  }
  if (lead.kind == MeetingKind::StartBackward) {
    engine.backward().start(/*has_batch=*/false);
  } else if (lead.kind == MeetingKind::FinishBackward) {
    hooked = engine.backward().finish();
  } else if (lead.kind == MeetingKind::Recover) {
    engine.backward().recover();
  } else if (lead.kind == MeetingKind::AllReduce && !(step && agreement.join().is_callback_due())) {
    agreement.answer_all_reduce(lead);
  } else if (lead.kind == MeetingKind::LeftJoin || !step) {
    agreement.meet(step ? "at the end of fsdp::join"
                        : "at the end of an fsdp::join with no step callback");
  } else {
    agreement.join().start_callback(lead);
    return [&engine, &step] { run_callback(engine, step); };
  }
  return [&engine, hooked = std::move(hooked)] { engine.backward().run_hooks(hooked); };
}

}  // namespace

void enter_join(Engine& engine, bool divides_by_active) {
  const BackwardPass::Entry entry(engine.backward());
  engine.context().refuse_in_backward("entering fsdp::join");
  Agreement& agreement = engine.agreement();
  if (agreement.join().is_open()) {
    fail_on(engine.rank(), "fsdp::join was entered inside another. Use one scope for the loop.");
  }
  agreement.meet(fmt::format("entering fsdp::join\nthe divisor {}",
                             divides_by_active ? "ActiveRanks" : "AllRanks"));
  agreement.join().open(divides_by_active);
}

void serve_active_ranks(Engine& engine, const std::function<void()>& step) {
  {
    const std::scoped_lock lock(engine.context().mutex());
    engine.agreement().join().note_joined();
  }
  while (const std::function<void()> rest = answer_next_meeting(engine, step)) {
    rest();
  }
}

void leave_join(Engine& engine) noexcept {
  const std::scoped_lock lock(engine.context().mutex());
  engine.agreement().join().close();
}

void note_write_in_join(const Managed& managed, bool zeroes, std::uint64_t history) {
  Engine& engine = *managed.engine;
  const std::scoped_lock lock(engine.context().mutex());
  JoinScope& join = engine.agreement().join();
  if (!join.is_open()) {
    return;
  }
  const bool to_weight = managed.role == Role::Shard || managed.role == Role::Handle;
  if (to_weight && !zeroes && join.is_step_due() && !engine.pager().is_any_lent()) {
    const BackwardPass::Entry entry(engine.backward());
    engine.agreement().meet("updating the weights");
    join.note_step();
  }
  join.note_write(managed, zeroes, history);
}

}  // namespace fsdp::detail

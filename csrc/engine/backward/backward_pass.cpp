#include "engine/backward/backward_pass.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "collectives/async_result.h"
#include "compat/autograd.h"
#include "compat/leaves.h"
#include "engine/backward/strays.h"
#include "param/rows.h"
#include "support/fail.h"
#include "support/hash.h"

namespace fsdp::detail {
namespace {

// A rank may well discard part of a forward. It has skipped a backward if it went on to look at
// `.grad`, or if that part used every parameter that the ranks train.
bool is_skipped_backward(const GraphLog::Discarded& discarded, const UnitRegistry& units) {
  for (const auto& [id, unit] : units.all()) {
    for (std::size_t index = 0; index < unit->size() && unit->drops == 0; ++index) {
      const Parameter& parameter = (*unit)[index];
      const at::Tensor handle = parameter.handle.lock();
      if (parameter.has_had_gradient && handle.defined() && handle.requires_grad() &&
          !discarded.parameters.contains(&parameter)) {
        return discarded.has_read_gradients;
      }
    }
  }
  return true;
}

}  // namespace

void refuse_if_final(const Unit& unit, std::size_t index) {
  if (unit[index].is_final) {
    fail_on(unit.groups().world->rank(),
            "backward needs parameter '{}' again after it has stepped it, as when a detached use "
            "comes first in the forward, or two reentrant checkpoints share it. Step this model "
            "after backward instead.",
            unit.name_of(index));
  }
}

BackwardPass::BackwardPass(Context& context, UnitRegistry& units, Agreement& agreement)
    : context_(&context), units_(&units), agreement_(&agreement) {
  agreement.listen({.met = [this] { graphs_.forget_uses(); }, .failing = [this] { discard(); }});
}

// Hooks on parameters run in the task of a pass that has finished, and start no other.
Need BackwardPass::kind_of_use() const {
  if (const int task = compat::graph_task_id(); task != compat::kNoGraphTask) {
    return task == finished_task_ ? Need::Infer : Need::Backward;
  }
  return c10::GradMode::is_enabled() ? Need::Forward : Need::Infer;
}

void BackwardPass::note_recorded_use(const Managed& handle) {
  const std::scoped_lock lock(context_->mutex());
  graphs_.note_use(handle.unit->primary()[handle.index]);
}

void BackwardPass::begin() {
  const Entry entry(*this);
  start_once();
}

void BackwardPass::take_gradient(Unit& unit, std::size_t index, const at::Tensor& gradient) {
  add_gradient(unit, index, gradient);
  if (step_) {
    step_finished_units();
  }
}

void BackwardPass::add_gradient(Unit& unit, std::size_t index, const at::Tensor& gradient) {
  const Entry entry(*this);
  start_once();
  refuse_if_final(unit, index);
  if (unit[index].decoded) {
    fail_on(context_->rank(), "parameter '{}' has got a gradient, but a frozen_codec stores it",
            unit.name_of(index));
  }
  graphs_.note_graph();
  check_attached(unit, index, context_->rank());
  wait_for_values(gradient);
  if (gradient.requires_grad()) {
    fail_on(context_->rank(),
            "backward with create_graph reached parameter '{}', but a reduced gradient is not "
            "differentiable. Use torch::autograd::grad on the module's member tensors.",
            unit.name_of(index));
  }
  const bool is_last =
      units_->reducer().of(unit).take(index, gradient, agreement_->join().divisor_of(unit));
  if (const std::optional<Need> reduction = unit.reduction(); is_last && reduction) {
    agreement_->require(unit, *reduction);
  }
}

void BackwardPass::start_once() {
  if (!token_) {
    start(/*has_batch=*/true);
    auto token = std::make_shared<int>();
    token_ = token;
    compat::at_end_of_backward([this, alive = context_->engine(), token = std::move(token)] {
      const ThreadRule::Guest guest;  // Autograd calls this on whichever thread finishes last.
      const Reducer::Hooked hooked = finish_own(token);
      step_finished_units();
      agreement_->writes().log().resume();
      run_hooks(hooked);
      step_other_units();
    });
  }
}

// Under `fsdp::join` the ranks count those with a batch, before any gradient is divided.
void BackwardPass::start(bool has_batch) {
  context_->progress().begin_step();
  if (JoinScope& join = agreement_->join(); join.is_open()) {
    if (step_) {
      fail_on(context_->rank(), "backward can't step an optimizer inside fsdp::join");
    }
    const Payloads ranks =
        agreement_->meet("starting backward", {has_batch ? 1 : 0}, MeetingKind::StartBackward);
    const auto with_batch = std::ranges::count(ranks.all(), Message{1});
    join.start_backward(static_cast<int>(with_batch) * (ranks.are_alike() ? context_->size() : 1));
  }
  units_->reducer().begin_pass();
}

Reducer::Hooked BackwardPass::finish_own(const std::shared_ptr<int>& token) {
  const Context::Lock lock(*context_);
  if (!token_ || token_->lock() != token) {
    fail_on(context_->rank(),
            "this backward's gradients were discarded, because the model was used outside it while "
            "it ran. Only one thread at a time may use a sharded model.");
  }
  graphs_.note_graph();
  finished_task_ = compat::graph_task_id();
  return finish();
}

Reducer::Hooked BackwardPass::finish() {
  Reducer& reducer = units_->reducer();
  reducer.note_last_gradient();
  for (const UnitId id : reducer.unreduced()) {
    // Only a reduction that takes a vote can carry a gradient that was not selected.
    for (auto unit = units_->find(id); unit; unit = units_->find(id)) {
      agreement_->require(*unit, unit->reduction().value_or(Need::Reduce));
      if (!units_->find(id) || !reducer.of(*unit).has_unselected_gradient()) {
        break;
      }
    }
  }
  Message own = reducer.arrivals();
  const GraphLog::Discarded discarded =
      agreement_->join().is_open() ? GraphLog::Discarded() : graphs_.discarded();
  own.push_back(discarded.forwards);
  std::vector<Message> arrivals =
      agreement_
          ->meet(fmt::format("finishing backward\nno_sync, all-reduce and stepping settings with "
                             "the digest {:x}",
                             units_->reduction_mode()),
                 own, MeetingKind::FinishBackward)
          .all();
  const bool discard_alike = std::ranges::all_of(
      arrivals, [&](const Message& message) { return message.back() == discarded.forwards; });
  std::ranges::for_each(arrivals, &Message::pop_back);
  reducer.note_arrivals(arrivals);
  if (!discard_alike) {
    check_skipped_backwards(discarded);
  }
  if (const Tensors leaves = graphs_.finish(); context_->size() > 1) {
    watch_strays(context_->engine(), leaves);
  }
  token_.reset();
  context_->progress().end_pass();
  context_->tracer().flush();
  agreement_->join().finish_backward();
  auto hooked = context_->communicate([&] { return reducer.publish(); });
  agreement_->release_copies(step_ ? Agreement::Occasion::Reset
                                   : Agreement::Occasion::EndOfBackward);
  return hooked;
}

void BackwardPass::check_skipped_backwards(const GraphLog::Discarded& discarded) {
  const std::vector<Message> skipped =
      agreement_
          ->meet("counting skipped backwards",
                 {is_skipped_backward(discarded, *units_) ? discarded.forwards : 0})
          .all();
  if (const auto [least, most] = std::ranges::minmax_element(skipped); *least != *most) {
    agreement_->fail_together(fmt::format(
        "rank {} has run a forward with gradients and skipped its backward, and rank {} has not, "
        "so they are a step apart. To leave a batch out, call backward on a loss of zero, or use "
        "fsdp::join. Turn gradients off around a forward that needs none.",
        most - skipped.begin(), least - skipped.begin()));
  }
}

void BackwardPass::set_step(Step step) {
  const std::scoped_lock lock(context_->mutex());
  if (step_) {
    fail_on(context_->rank(), "backward already steps an optimizer. Give one scope all of them.");
  }
  step_ = std::move(step);
}

void BackwardPass::require_own_step(const Managed& shard) const {
  if (is_under_way() && !shard.parameter().is_final) {
    fail_on(context_->rank(), "a hook in backward writes to {}, which backward may still need",
            shard.describe());
  }
}

void BackwardPass::step_finished_units() {
  const auto next = [&] {
    const Context::Lock lock(*context_);
    std::optional<Reducer::Finished> finished = units_->reducer().take_finished();
    if (const auto unit = finished ? units_->find(finished->unit) : nullptr) {
      context_->communicate([&] {
        units_->gatherer().finish(*unit);
        if (unit->is_offloaded()) {
          context_->memory().streams().finish_uploads();
        }
      });
    }
    return finished;
  };
  while (std::optional<Reducer::Finished> finished = step_ ? next() : std::nullopt) {
    agreement_->writes().log().postpone();
    agreement_->set_stepping(true);
    const auto end = c10::make_scope_exit([&] { agreement_->set_stepping(false); });
    for (const HookedGradient& gradient : std::exchange(finished->hooked, {})) {
      deliver(gradient);
    }
    step(std::move(finished->shards));
  }
}

// Those that not all ranks were done with, and those whose gradients an earlier backward has left.
void BackwardPass::step_other_units() {
  std::vector<Tensors> by_unit;
  if (step_) {
    const std::scoped_lock lock(context_->mutex());
    for (const auto& [id, unit] : units_->all()) {
      Tensors& shards = by_unit.emplace_back();
      for (std::size_t i = 0;
           i < unit->size() && unit->settings().early && unit->reduction() == Need::Reduce; ++i) {
        shards.push_back((*unit)[i].shard.lock());
      }
    }
  }
  for (Tensors& shards : by_unit) {
    step(std::move(shards));
  }
}

void BackwardPass::step(Tensors shards) {
  std::erase_if(shards, [](const at::Tensor& shard) {
    return !shard.defined() || !find_sharded(shard)->parameter().steps_in_backward ||
           !shard.grad().defined() || is_consumed(shard.grad());
  });
  if (shards.empty()) {
    return;
  }
  step_(shards);
  const Context::Lock lock(*context_);
  for (const at::Tensor& shard : shards) {
    shard.mutable_grad() = consumed_gradient(*find_sharded(shard));
  }
}

// A hook may read gradients or weights on one rank alone, so the others keep theirs until it ends.
void BackwardPass::run_hooks(const Reducer::Hooked& hooked) {
  for (const HookedGradient& gradient : hooked.gradients) {
    deliver(gradient);
  }
  if (hooked.on_any_rank) {
    const Context::Lock lock(*context_);
    agreement_->meet("waiting for the hooks on parameters to end");
  }
}

void BackwardPass::deliver(const HookedGradient& hooked) {
  const auto& [shard, gradient, pass] = hooked;
  if (!gradient.defined()) {
    fail_on(
        context_->rank(),
        "a hook on parameter '{}' needs the reduced gradient of each backward, and no_sync puts "
        "the reduction off. Leave gradient sync and the all-reduce on, or remove the hook.",
        find_parameter(shard)->name());
  }
  const c10::NoGradGuard no_grad;
  if (const at::Tensor result = compat::run_hooks(shard, gradient); !result.is_same(gradient)) {
    gradient.copy_(result);
  }
  at::Tensor& grad = shard.mutable_grad();
  if (!grad.defined()) {
    grad = gradient;
  } else if (find_sharded(gradient)->contents.history.digest == hash_together(0, pass) &&
             lie_alike(grad, gradient)) {
    // The hooks changed nothing, so `.grad` must get the same history as on a rank without hooks.
    const Context::Lock lock(*context_);
    rows_of(grad).add_(rows_of(gradient));
    extend_history(grad, pass);
    context_->leave_stream();
  } else {
    grad.add_(gradient);
  }
  compat::run_hooks_after_accumulation(shard);
}

void BackwardPass::forget_unreduced(const Unit& unit, std::size_t index) {
  const Entry entry(*this);
  if (!unit.is_dropped) {
    units_->reducer().of(unit).forget_unreduced(index);
  }
}

void BackwardPass::set_sync(Unit& unit, bool ReduceSettings::* setting, bool value) {
  const std::scoped_lock lock(context_->mutex());
  context_->refuse_in_backward("changing how gradients are reduced");
  unit.change_settings().*setting = value;
}

void BackwardPass::recover_if_failed() {
  if (token_ && (token_->expired() || compat::graph_task_id() == compat::kNoGraphTask)) {
    recover();
  }
}

void BackwardPass::recover() {
  token_.reset();
  units_->reducer().stop_pass();  // The meeting finishes the reductions that are under way.
  agreement_->meet("recovering from a backward that threw", {}, MeetingKind::Recover);
  discard();
  agreement_->release_copies(Agreement::Occasion::Reset);
}

void BackwardPass::discard() {
  token_.reset();
  agreement_->writes().log().resume();
  units_->reducer().abandon_pass();
  graphs_.finish();
}

}  // namespace fsdp::detail

#include "runtime/joining.h"

#include <ATen/Dispatch.h>
#include <ATen/ops/full.h>
#include <fsdp/local_scope.h>

#include <algorithm>
#include <limits>

#include "runtime/engine.h"
#include "runtime/managed.h"
#include "support/fail.h"
#include "support/hash.h"

namespace fsdp::detail {

namespace {

c10::Scalar neutral_element(c10d::ReduceOp::RedOpType op, at::ScalarType dtype) {
  if (op == c10d::ReduceOp::SUM) {
    return 0;
  }
  const bool highest = op == c10d::ReduceOp::MIN;
  if (c10::isFloatingType(dtype)) {
    return (highest ? 1 : -1) * std::numeric_limits<double>::infinity();
  }
  return AT_DISPATCH_INTEGRAL_TYPES_AND(at::kBool, dtype, "all_reduce", [&] {
    using Limits = std::numeric_limits<scalar_t>;
    return c10::Scalar(highest ? Limits::max() : Limits::lowest());
  });
}

}  // namespace

void Joining::open(bool divides_by_active) {
  const Engine::Entry entry(*engine_);
  engine_->refuse_in_backward("entering fsdp::join");
  if (scope_) {
    fail_on(engine_->rank(), "fsdp::join was entered inside another. Use one scope for the loop.");
  }
  engine_->abandon_failed_backward();
  engine_->meet(fmt::format("entering fsdp::join\nthe divisor {}",
                            divides_by_active ? "ActiveRanks" : "AllRanks"));
  scope_ = Scope{.divides_by_active = divides_by_active};
}

void Joining::close() noexcept {
  const std::scoped_lock lock(engine_->mutex_);
  scope_.reset();
}

void Joining::serve(const std::function<void()>& step) {
  if (const std::scoped_lock lock(engine_->mutex_); scope_) {
    scope_->callback_is_due = false;  // The loop has taken the step for its own last backward.
  }
  while (const std::function<void()> rest = answer(step)) {
    rest();
  }
}

std::function<void()> Joining::answer(const std::function<void()>& step) {
  Engine& engine = *engine_;
  const Engine::Entry entry(engine);
  engine.abandon_failed_backward();
  if (!engine.attend(Coordinator::kJoined, {}).summons) {
    confer(Summons::End);
    return nullptr;
  }
  if (scope_) {
    scope_->follows = true;
  }
  const Briefing lead = confer(Summons::End);
  const Summons summons = lead.summons;
  Reducer::Hooked hooked;
  if (summons == Summons::StartBackward) {
    engine.progress_.begin_step();
    start_backward(/*active=*/false);
    engine.reducer_.begin_pass();
  } else if (summons == Summons::FinishBackward) {
    hooked = engine.finish_pass();
  } else if (summons == Summons::Recover) {
    engine.recover();
  } else if (summons == Summons::Reduce && !(step && scope_ && scope_->callback_is_due)) {
    answer_reduction(lead);
  } else if (summons == Summons::Outside || !step) {
    engine.meet(step ? "at the end of fsdp::join"
                     : "at the end of an fsdp::join with no step callback");
  } else {
    if (scope_) {
      scope_->callback_is_due = false;
      scope_->unanswered = summons == Summons::Reduce ? std::optional(lead) : std::nullopt;
    }
    return [this, &engine, &step, before = engine.meetings_] {
      step();
      const Engine::Entry again(engine);
      if (const auto left = take_unanswered()) {
        answer_reduction(*left);
      } else if (engine.meetings_ == before) {
        engine.meet("at the end of fsdp::join, whose step callback makes no such call");
      }
    };
  }
  return [&engine, hooked = std::move(hooked)] { engine.run_hooks(hooked); };
}

std::optional<Briefing> Joining::take_unanswered() {
  return scope_ ? std::exchange(scope_->unanswered, std::nullopt) : std::nullopt;
}

// NOLINTNEXTLINE(misc-no-recursion): the meeting finds nothing unanswered.
void Joining::answer_reduction(const Briefing& lead) {
  const auto [op, dtype, count] = lead.reduction;
  const auto operation = static_cast<c10d::ReduceOp::RedOpType>(op);
  engine_->meet(lead.purpose);
  const at::Tensor values =
      at::full({count}, neutral_element(operation, static_cast<at::ScalarType>(dtype)),
               at::TensorOptions(engine_->device()).dtype(static_cast<at::ScalarType>(dtype)));
  engine_->communicate([&] { engine_->groups_.world().all_reduce({values}, operation).wait(); });
}

// NOLINTNEXTLINE(misc-no-recursion): the same.
void Joining::catch_up(const std::string& purpose) {
  std::optional<Briefing> lead = take_unanswered();
  while (lead && lead->summons == Summons::Reduce && lead->purpose != purpose) {
    answer_reduction(*lead);
    engine_->attend(Coordinator::kJoined, {});
    lead = confer(Summons::End);
  }
}

void Joining::start_backward(bool active) {
  if (scope_) {
    const auto ranks = engine_->meet("starting backward", {active ? 1 : 0}, Summons::StartBackward);
    scope_->active = static_cast<int>(std::ranges::count(ranks, Message{1}));
    scope_->writes = 0;
  }
}

void Joining::finish_backward() {
  if (scope_) {
    scope_->step_is_due = true;
    scope_->callback_is_due = std::ranges::any_of(
        units(), [](const Unit* unit) { return unit->reduction() == Need::Reduce; });
    scope_->zeroed.clear();
  }
}

double Joining::divisor_of(const Unit& unit) const {
  return unit.settings.divide_factor.value_or(
      scope_ && scope_->divides_by_active ? scope_->active : engine_->size());
}

void Joining::note_write(const Managed& managed, bool zeroes, std::uint64_t history) {
  const std::scoped_lock lock(engine_->mutex_);
  if (!scope_) {
    return;
  }
  const Unit& unit = managed.unit->primary();
  const bool to_gradient = managed.role == Role::Gradient;
  const bool to_weight = !to_gradient && managed.role != Role::Derived;
  if (zeroes) {
    scope_->zeroed.emplace(unit.id(), managed.index);
    return;
  }
  if (to_gradient) {
    scope_->zeroed.erase({unit.id(), managed.index});
  } else if (to_weight && scope_->step_is_due && engine_->lent_.empty()) {
    const Engine::Entry entry(*engine_);
    engine_->abandon_failed_backward();
    engine_->meet("updating the weights");
    scope_->step_is_due = false;
  }
  if (!LocalScope::is_active()) {  // What it writes there may depend on the rank's rows.
    scope_->writes += hash_together(unit.id(), managed.index, history);
  }
}

std::vector<Unit*> Joining::units() const {
  std::vector<Unit*> all;
  for (const auto& [id, unit] : engine_->units_) {
    if (!unit->is_twin() && unit->drops == 0) {
      all.push_back(unit.get());
    }
  }
  return all;
}

GradientState Joining::state_of(const Unit& unit, std::size_t index) const {
  const at::Tensor shard = unit[index].shard.lock();
  if (!shard.defined() || !shard.grad().defined()) {
    return GradientState::Absent;
  }
  if (const Managed* const known = find_by_storage(shard.grad());
      known == nullptr || known->role != Role::Gradient) {
    return GradientState::Foreign;
  }
  return scope_ && scope_->zeroed.contains({unit.id(), index}) ? GradientState::Zeroed
                                                               : GradientState::Live;
}

Briefing Joining::brief(Summons summons) const {
  if (!scope_) {
    return {.summons = Summons::Outside};
  }
  Briefing briefing{.follows = scope_->follows, .summons = summons, .writes = scope_->writes};
  if (summons == Summons::FinishBackward || summons == Summons::Recover) {
    return briefing;
  }
  for (const Unit* const unit : units()) {
    briefing.reductions += static_cast<char>('0' + (unit->settings.sync ? 1 : 0) +
                                             (unit->settings.all_reduce ? 2 : 0));
    for (std::size_t index = 0; index < unit->size(); ++index) {
      const at::Tensor shard = (*unit)[index].shard.lock();
      briefing.gradients += static_cast<char>(state_of(*unit, index));
      briefing.trains += shard.defined() && shard.requires_grad() ? '1' : '0';
    }
  }
  return briefing;
}

// What another rank has done otherwise than the lead, and can't make up for.
std::optional<std::string> Joining::lag_of(const Briefing& other, const Briefing& lead) const {
  if (other.writes != lead.writes) {
    return "has not made the same writes since the last backward, or with another learning rate";
  }
  if (lead.summons != Summons::StartBackward) {
    return std::nullopt;
  }
  std::size_t place = 0;
  for (const Unit* const unit : units()) {
    for (std::size_t index = 0; index < unit->size(); ++index, ++place) {
      const auto state = static_cast<GradientState>(lead.gradients.at(place));
      if (state == GradientState::Foreign) {
        return fmt::format("lacks the tensor that was assigned to the .grad of '{}'",
                           unit->name_of(index));
      }
      if (state == GradientState::Live && other.gradients.at(place) != lead.gradients[place]) {
        return fmt::format("has cleared the gradient of '{}', which the others still add to",
                           unit->name_of(index));
      }
      if (lead.trains.at(place) > other.trains.at(place)) {
        return fmt::format("has '{}' frozen, which the others train", unit->name_of(index));
      }
    }
  }
  return std::nullopt;
}

void Joining::follow(const Briefing& lead) {
  if (lead.reductions.empty() || !scope_) {
    return;
  }
  auto reduction = lead.reductions.begin();
  auto gradient = lead.gradients.begin();
  for (Unit* const unit : units()) {
    const int bits = *reduction++ - '0';
    unit->settings.sync = bits % 2 == 1;
    unit->settings.all_reduce = bits >= 2;
    for (std::size_t index = 0; index < unit->size(); ++index) {
      const auto state = static_cast<GradientState>(*gradient++);
      if (state == GradientState::Absent || state == GradientState::Zeroed) {
        engine_->reducer_.of(*unit).clear(index, state == GradientState::Absent);
      }
      if (state == GradientState::Zeroed) {
        scope_->zeroed.emplace(unit->id(), index);
      }
    }
  }
}

Briefing Joining::confer(Summons own, const std::string& purpose, const Message& payload) {
  Briefing mine = brief(own);
  if (own == Summons::Reduce) {
    mine.purpose = purpose;
    std::ranges::copy(payload, mine.reduction.begin());
  }
  std::vector<Briefing> all;
  for (const auto& text :
       engine_->communicate([&] { return channel_.exchange_text(mine.encode()); })) {
    all.push_back(Briefing::decode(text));
  }
  // The *lead* is the first active rank, or at the end, the first that was active to the last.
  const Briefing& lead = *std::ranges::min_element(all, {}, [](const Briefing& each) {
    return std::pair(each.summons == Summons::End, each.follows);
  });
  for (int rank = 0; rank < std::ssize(all); ++rank) {
    const bool checks = lead.summons == Summons::End ||
                        (lead.summons == Summons::StartBackward && all[rank].follows);
    if (const auto lag = checks ? lag_of(all[rank], lead) : std::nullopt) {
      engine_->start_again(fmt::format(
          "rank {} came to the end of fsdp::join before rank {}, and {}. The step callback must do "
          "all that the loop does to weights, their averages, gradients and the optimizer.",
          rank, &lead - all.data(), *lag));
    }
  }
  if (scope_ && scope_->follows && own == Summons::End) {
    follow(lead);
  }
  // So a callback that answers the wrong call stops before it writes.
  if (scope_ && lead.summons == Summons::Step) {
    scope_->step_is_due = true;
  }
  return lead;
}

}  // namespace fsdp::detail

#include "engine/agreement/join_scope.h"

#include <fmt/format.h>
#include <fsdp/local_scope.h>

#include <algorithm>

#include "support/hash.h"

namespace fsdp::detail {

void JoinScope::start_backward(int active) {
  state_.active = active;
  state_.writes = 0;
}

void JoinScope::finish_backward() {
  if (is_open()) {
    state_.is_step_due = true;
    state_.is_callback_due = std::ranges::any_of(
        live_units(), [](const Unit* unit) { return unit->reduction() == Need::Reduce; });
    state_.zeroed.clear();
  }
}

double JoinScope::divisor_of(const Unit& unit) const {
  return unit.divisor(state_.divides_by_active ? state_.active : context_->size());
}

void JoinScope::note_write(const Managed& managed, bool zeroes, std::uint64_t history) {
  const ParameterId parameter(managed.unit->primary().id(), managed.index);
  if (zeroes) {
    state_.zeroed.insert(parameter);
    return;
  }
  if (managed.role == Role::Gradient) {
    state_.zeroed.erase(parameter);
  }
  if (!LocalScope::is_active()) {  // What it writes there may depend on the rank's rows.
    state_.writes += hash_together(parameter.first, parameter.second, history);
  }
}

void JoinScope::start_callback(const JoinStatus& lead) {
  state_.is_callback_due = false;
  state_.unanswered = lead.kind == MeetingKind::AllReduce ? std::optional(lead) : std::nullopt;
}

std::vector<Unit*> JoinScope::live_units() const {
  std::vector<Unit*> all;
  for (const auto& [id, unit] : units_->all()) {
    if (!unit->is_exact() && unit->drops == 0) {
      all.push_back(unit.get());
    }
  }
  return all;
}

GradientState JoinScope::state_of(const Unit& unit, std::size_t index) const {
  const at::Tensor shard = unit[index].shard.lock();
  if (!shard.defined() || !shard.grad().defined()) {
    return GradientState::Absent;
  }
  if (const Managed* const known = find_by_storage(shard.grad());
      known == nullptr || known->role != Role::Gradient) {
    return GradientState::Foreign;
  }
  return state_.zeroed.contains({unit.id(), index}) ? GradientState::Zeroed : GradientState::Live;
}

JoinStatus JoinScope::own_status(MeetingKind kind) const {
  if (!is_open()) {
    return {.kind = MeetingKind::LeftJoin};
  }
  JoinStatus status{.follows = state_.follows, .kind = kind, .writes = state_.writes};
  if (kind == MeetingKind::FinishBackward || kind == MeetingKind::Recover) {
    return status;
  }
  for (const Unit* const unit : live_units()) {
    status.reductions += static_cast<char>('0' + (unit->settings().sync ? 1 : 0) +
                                           (unit->settings().all_reduce ? 2 : 0));
    for (std::size_t index = 0; index < unit->size(); ++index) {
      const at::Tensor shard = (*unit)[index].shard.lock();
      status.gradients += static_cast<char>(state_of(*unit, index));
      status.trains += shard.defined() && shard.requires_grad() ? '1' : '0';
    }
  }
  return status;
}

// What another rank has done otherwise than the lead, and can't make up for.
std::optional<std::string> JoinScope::lag_of(const JoinStatus& other,
                                             const JoinStatus& lead) const {
  if (other.writes != lead.writes) {
    return "has not made the same writes since the last backward, or with another learning rate";
  }
  if (lead.kind != MeetingKind::StartBackward) {
    return std::nullopt;
  }
  std::size_t place = 0;
  for (const Unit* const unit : live_units()) {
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

void JoinScope::follow(const JoinStatus& lead) {
  if (lead.reductions.empty()) {
    return;
  }
  auto reduction = lead.reductions.begin();
  auto gradient = lead.gradients.begin();
  for (Unit* const unit : live_units()) {
    const int bits = *reduction++ - '0';
    unit->change_settings().sync = bits % 2 == 1;
    unit->change_settings().all_reduce = bits >= 2;
    for (std::size_t index = 0; index < unit->size(); ++index) {
      const auto state = static_cast<GradientState>(*gradient++);
      if (state == GradientState::Absent || state == GradientState::Zeroed) {
        units_->reducer().of(*unit).clear(index, state == GradientState::Absent);
      }
      if (state == GradientState::Zeroed) {
        state_.zeroed.emplace(unit->id(), index);
      }
    }
  }
}

JoinScope::Exchange JoinScope::exchange_status(MeetingKind kind, const std::string& purpose,
                                               const Message& payload) {
  JoinStatus own = own_status(kind);
  if (kind == MeetingKind::AllReduce) {
    own.purpose = purpose;
    std::ranges::copy(payload, own.reduction.begin());
  }
  std::vector<JoinStatus> all;
  for (const auto& text :
       context_->communicate([&] { return channel_.exchange_text(own.encode()); })) {
    all.push_back(JoinStatus::decode(text));
  }
  const JoinStatus& lead = *std::ranges::min_element(all, {}, [](const JoinStatus& each) {
    return std::pair(each.kind == MeetingKind::Joined, each.follows);
  });
  for (int rank = 0; rank < std::ssize(all); ++rank) {
    const bool checks = lead.kind == MeetingKind::Joined ||
                        (lead.kind == MeetingKind::StartBackward && all[rank].follows);
    if (const auto lag = checks ? lag_of(all[rank], lead) : std::nullopt) {
      return {lead, fmt::format("rank {} came to the end of fsdp::join before rank {}, and {}. The "
                                "step callback must do all that the loop does to weights, their "
                                "averages, gradients and the optimizer.",
                                rank, &lead - all.data(), *lag)};
    }
  }
  if (state_.follows && kind == MeetingKind::Joined) {
    follow(lead);
  }
  // The callback's first write is then a meeting. If the others are not stepping, that meeting
  // fails before any weight has changed.
  state_.is_step_due |= lead.kind == MeetingKind::Other;
  return {lead};
}

}  // namespace fsdp::detail

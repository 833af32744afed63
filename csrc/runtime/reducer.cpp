#include "runtime/reducer.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "compat/autograd.h"

namespace fsdp::detail {
namespace {

constexpr std::size_t kWordBits = 63;

// Arrivals travel as pairs of words: a unit with the number of a group of its parameters, then one
// bit for each parameter in the group.
constexpr std::int64_t kGroupsPerUnit = std::int64_t{1} << 31U;

Tensors differentiable(Tensors segments) {
  std::erase_if(segments, [](const at::Tensor& segment) {
    return !segment.is_floating_point() && !segment.is_complex();
  });
  return segments;
}

}  // namespace

Reducer::State& Reducer::state_of(const Unit& unit) {
  State& state = states_[unit.id()];
  if (state.unit == nullptr) {
    state.unit = &unit;
    state.arrived.resize(unit.size());
    state.staged.resize(unit.size());
  }
  return state;
}

void Reducer::open_inbox(State& state) {
  if (!state.inbox) {
    state.inbox = memory_->lease(state.unit->layout().full_bytes());
    state.in_inbox.assign(state.unit->size(), false);
  }
}

bool Reducer::take(const Unit& unit, std::size_t index, const at::Tensor& leaf) {
  State& state = state_of(unit);
  state.arrived[index] = true;
  if (unit[index].replicated) {
    return false;
  }
  const at::Tensor gradient = std::exchange(leaf.mutable_grad(), at::Tensor());
  open_inbox(state);
  // Dividing first costs nothing beyond the copy, and keeps a half-precision sum in range.
  const double scale = 1.0 / transport_->size();
  at::Tensor slot = unit.whole_in(*state.inbox, index);
  if (state.in_inbox[index]) {
    slot.add_(gradient, scale);
  } else if (gradient.is_sparse()) {
    slot.zero_().add_(gradient, scale);
  } else {
    at::mul_out(slot, gradient, at::native::wrapped_scalar_tensor(scale));
  }
  state.in_inbox[index] = true;

  if (const int task = compat::graph_task_id(); state.graph_task != task) {
    state.graph_task = task;
    state.awaited = 0;
    for (std::size_t i = 0; i < unit.size(); ++i) {
      const at::Tensor handle = unit[i].handle.lock();
      if (!unit[i].replicated && handle.defined() && compat::expects_gradient(handle)) {
        ++state.awaited;
      }
    }
  }
  return --state.awaited == 0;
}

// If the whole unit trains and has no gradient yet, the reduction can write its result straight
// into the memory that becomes the shards' `.grad`.
bool Reducer::stage_flat(State& state) {
  const Unit& unit = *state.unit;
  for (std::size_t i = 0; i < unit.size(); ++i) {
    const at::Tensor shard = unit[i].shard.lock();
    if (!unit[i].replicated && (!shard.defined() || !shard.requires_grad() ||
                                shard.grad().defined() || state.staged[i].defined())) {
      return false;
    }
  }
  if (state.flat.use_count() != 1) {
    state.flat = memory_->allocate(unit.layout().shard_bytes());
  }
  for (std::size_t i = 0; i < unit.size(); ++i) {
    if (!unit[i].replicated) {
      state.staged[i] = make_gradient_(unit, i, state.flat, unit.rows(i).shard_offset);
    }
  }
  return true;
}

void Reducer::reduce(const Unit& unit) {
  land();
  State& state = state_of(unit);
  open_inbox(state);
  for (std::size_t i = 0; i < unit.size(); ++i) {
    if (!unit[i].replicated && !state.in_inbox[i]) {
      unit.whole_in(*state.inbox, i).zero_();
    }
  }
  // Stale bytes could read as NaN, which NCCL can be set to look for.
  for (const Gap& gap : unit.layout().gaps()) {
    state.inbox->view(gap.offset, at::kByte, {gap.bytes}).zero_();
  }
  Flight flight{.state = &state,
                .in_place = !stage_flat(state),
                .inbox = std::move(state.inbox),
                .scratch = memory_->lease(transport_->scratch_bytes(unit.layout().shard_bytes())),
                .pending = {}};
  flight.pending = transport_->reduce_scatter(
      differentiable(flight.in_place ? unit.own_pieces_in(*flight.inbox)
                                     : unit.pieces_in(*state.flat)),
      differentiable(unit.segments_in(*flight.inbox)), flight.scratch->bytes());
  flight_ = std::move(flight);
  ++count_;
}

void Reducer::land() {
  if (flight_) {
    flight_->pending.wait();
    if (flight_->in_place) {
      accumulate(*flight_->state, *flight_->inbox);
    }
    flight_.reset();
  }
}

void Reducer::accumulate(State& state, const Buffer& inbox) {
  const Unit& unit = *state.unit;
  Tensors totals;
  Tensors terms;
  for (std::size_t i = 0; i < unit.size(); ++i) {
    const at::Tensor shard = unit[i].shard.lock();
    if (unit[i].replicated || !shard.defined() || !shard.requires_grad()) {
      continue;
    }
    at::Tensor term = unit.own_rows_in(inbox, i);
    if (state.staged[i].defined() || (in_backward_ && shard.grad().defined())) {
      totals.push_back(state.staged[i].defined() ? state.staged[i] : shard.grad());
      terms.push_back(std::move(term));
    } else {
      const auto bytes = static_cast<std::int64_t>(term.nbytes());
      state.staged[i] = make_gradient_(unit, i, memory_->allocate(bytes), 0).copy_(term);
    }
  }
  if (!totals.empty()) {
    at::_foreach_add_(totals, terms);
  }
}

std::vector<UnitId> Reducer::unreduced() const {
  std::vector<UnitId> units;
  for (const auto& [id, state] : std::views::reverse(states_)) {
    if (state.inbox) {
      units.push_back(id);
    }
  }
  return units;
}

Message Reducer::arrivals() const {
  Message message;
  for (const auto& [id, state] : states_) {
    for (std::size_t first = 0; first < state.arrived.size(); first += kWordBits) {
      std::uint64_t bits = 0;
      for (std::size_t i = first; i < std::min(first + kWordBits, state.arrived.size()); ++i) {
        bits |= static_cast<std::uint64_t>(state.arrived[i]) << (i - first);
      }
      if (bits != 0) {
        message.push_back((id * kGroupsPerUnit) + static_cast<std::int64_t>(first / kWordBits));
        message.push_back(static_cast<std::int64_t>(bits));
      }
    }
  }
  return message;
}

void Reducer::publish(const std::vector<Message>& arrivals) {
  land();
  std::map<std::int64_t, std::uint64_t> anywhere;
  for (const Message& message : arrivals) {
    for (std::size_t i = 0; i < message.size(); i += 2) {
      anywhere[message[i]] |= static_cast<std::uint64_t>(message[i + 1]);
    }
  }
  for (const auto& [group, bits] : anywhere) {
    // A unit that any rank has dropped is gone on all of them.
    const auto state = states_.find(static_cast<UnitId>(group / kGroupsPerUnit));
    for (std::size_t bit = 0; bit < kWordBits && state != states_.end(); ++bit) {
      if (((bits >> bit) & 1U) != 0) {
        publish(state->second,
                (static_cast<std::size_t>(group % kGroupsPerUnit) * kWordBits) + bit);
      }
    }
  }
  discard();
}

void Reducer::publish(State& state, std::size_t index) {
  const Parameter& parameter = (*state.unit)[index];
  const at::Tensor shard = parameter.shard.lock();
  if (!shard.defined()) {
    return;
  }
  at::Tensor& grad = shard.mutable_grad();
  if (parameter.replicated) {
    // Earlier passes left the same sum on every rank, so it is its own mean.
    if (!grad.defined() || grad.is_sparse()) {
      grad = grad.defined() ? grad.to_dense() : at::zeros_like(shard);
    }
    const at::Tensor mean = grad.div(transport_->size()).contiguous();
    transport_->all_reduce(mean, c10d::ReduceOp::SUM).wait();
    grad.copy_(mean);
  } else if (!grad.defined()) {
    grad = std::move(state.staged[index]);
  } else if (state.staged[index].defined()) {
    grad.add_(state.staged[index]);
  }
}

void Reducer::discard() {
  in_backward_ = false;
  land();
  for (auto& [id, state] : states_) {
    state.inbox.reset();
    state.graph_task = compat::kNoGraphTask;
    std::ranges::fill(state.staged, at::Tensor());
    state.arrived.assign(state.arrived.size(), false);
  }
}

void Reducer::forget(const Unit& unit) {
  if (flight_ && flight_->state->unit == &unit) {
    land();
  }
  states_.erase(unit.id());
}

}  // namespace fsdp::detail

#include "collectives/reducer.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace fsdp::detail {
namespace {

// Arrivals travel as three words: a unit with the number of a group of its parameters, a bit for
// each in the group that has a gradient, and a bit for each that has hooks.
constexpr std::size_t kWordBits = 63;
constexpr std::int64_t kGroupsPerUnit = 0x8000'0000;

}  // namespace

void Reducer::add(Unit& unit, UnitGradients::MakeGradient make_gradient) {
  units_.emplace(unit.id(), UnitGradients(unit, *memory_, std::move(make_gradient)));
}

void Reducer::reduce(const Unit& unit, bool is_partial) {
  advance();
  if (is_in_flight(unit)) {  // A later stage still writes to what this one would add to.
    finish_all();
  }
  working_on_(unit);
  const Tracer::Span span(*tracer_, Tracer::Activity::Reduce, unit.label());
  in_flight_.emplace_back(of(unit), *memory_, is_partial, in_backward_);
  ++count_;
}

void Reducer::advance() {
  for (auto reduction = in_flight_.begin(); reduction != in_flight_.end();) {
    working_on_(reduction->unit());
    const Tracer::Span span(*tracer_, Tracer::Activity::AwaitReduction, reduction->unit().label());
    reduction =
        reduction->advance(in_backward_) ? in_flight_.erase(reduction) : std::next(reduction);
  }
}

void Reducer::finish_all() {
  while (!in_flight_.empty()) {
    advance();
  }
}

bool Reducer::is_in_flight(const Unit& unit, bool only_partial) const {
  return std::ranges::any_of(in_flight_, [&](const Reduction& reduction) {
    return &reduction.unit() == &unit && (!only_partial || reduction.is_partial());
  });
}

std::vector<UnitId> Reducer::unreduced() const {
  std::vector<UnitId> units;
  for (const auto& [id, gradients] : std::views::reverse(units_)) {
    const Unit& unit = gradients.unit();
    const bool half_done = gradients.has_partial() || is_in_flight(unit, /*only_partial=*/true);
    if (unit.reduction() &&
        (gradients.has_input() || (half_done && unit.reduction() == Need::Reduce))) {
      units.push_back(id);
    }
  }
  return units;
}

Message Reducer::arrivals() const {
  Message message;
  for (const auto& [id, gradients] : units_) {
    const std::size_t size = gradients.unit().size();
    for (std::size_t first = 0; first < size; first += kWordBits) {
      std::uint64_t bits = 0;
      std::uint64_t hooks = 0;
      for (std::size_t i = first; i < std::min(first + kWordBits, size); ++i) {
        bits |= static_cast<std::uint64_t>(gradients.has_gradient(i)) << (i - first);
        hooks |= static_cast<std::uint64_t>(gradients.has_hooks(i)) << (i - first);
      }
      if (bits != 0 || hooks != 0) {
        message.insert(message.end(),
                       {(id * kGroupsPerUnit) + static_cast<std::int64_t>(first / kWordBits),
                        static_cast<std::int64_t>(bits), static_cast<std::int64_t>(hooks)});
      }
    }
  }
  return message;
}

void Reducer::begin_pass() {
  for (auto& [id, gradients] : units_) {
    if (!gradients.unit().is_dropped) {
      gradients.follow_zero_grad();
      gradients.check_nothing_lost();
      gradients.check_assigned();
    }
  }
  in_backward_ = true;
}

void Reducer::note_arrivals(const std::vector<Message>& arrivals) {
  arrivals_.clear();
  std::map<std::int64_t, std::pair<std::uint64_t, std::uint64_t>> anywhere;
  for (const Message& message : arrivals) {
    for (std::size_t i = 0; i < message.size(); i += 3) {
      anywhere[message[i]].first |= static_cast<std::uint64_t>(message[i + 1]);
      anywhere[message[i]].second |= static_cast<std::uint64_t>(message[i + 2]);
    }
  }
  for (const auto& [group, words] : anywhere) {
    const auto [bits, hooks] = words;
    const auto unit = units_.find(static_cast<UnitId>(group / kGroupsPerUnit));
    for (std::size_t bit = 0; bit < kWordBits && unit != units_.end(); ++bit) {
      if (((bits >> bit) & 1U) != 0) {
        const auto index = (static_cast<std::size_t>(group % kGroupsPerUnit) * kWordBits) + bit;
        unit->second.note_arrival(index);
        arrivals_.push_back({unit->first, index, ((hooks >> bit) & 1U) != 0});
      }
    }
  }
}

Reducer::Hooked Reducer::publish() {
  Hooked hooked;
  for (const Arrival& arrival : arrivals_) {
    if (const auto unit = units_.find(arrival.unit); unit != units_.end()) {
      hooked.on_any_rank |= arrival.is_hooked;
      unit->second.publish(arrival.index, arrival.is_hooked, hooked.gradients);
    }
  }
  stop_pass();
  for (auto& [id, gradients] : units_) {
    gradients.end_pass();
  }
  return hooked;
}

void Reducer::abandon_pass() {
  stop_pass();
  for (auto& [id, gradients] : units_) {
    gradients.abandon_pass();
  }
}

void Reducer::drop(const Unit& unit) {
  if (const auto found = units_.find(unit.id()); found != units_.end() && !is_in_flight(unit)) {
    found->second.free();
  }
}

void Reducer::forget(const Unit& unit) {
  finish_all();
  units_.erase(unit.id());
}

}  // namespace fsdp::detail

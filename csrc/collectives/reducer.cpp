#include "collectives/reducer.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

#include "compat/leaves.h"

namespace fsdp::detail {
namespace {

// Arrivals travel as four words: a unit with the number of a group of its parameters, and a bit for
// each in the group that has a gradient, that has hooks, and that trains.
constexpr std::size_t kArrivalWords = 4;
constexpr std::size_t kWordBits = 63;
constexpr std::int64_t kGroupsPerUnit = 0x8000'0000;

void append_arrivals(const UnitGradients& gradients, Message& message) {
  const std::size_t size = gradients.unit().size();
  for (std::size_t first = 0; first < size; first += kWordBits) {
    std::array<std::uint64_t, 3> bits{};
    for (std::size_t i = first; i < std::min(first + kWordBits, size); ++i) {
      bits[0] |= static_cast<std::uint64_t>(gradients.has_gradient(i)) << (i - first);
      if (const at::Tensor shard = gradients.shard_if_trained(i); shard.defined()) {
        bits[1] |= static_cast<std::uint64_t>(compat::has_hooks(shard)) << (i - first);
        bits[2] |= std::uint64_t{1} << (i - first);
      }
    }
    if (bits != decltype(bits){}) {
      message.push_back((gradients.unit().id() * kGroupsPerUnit) +
                        static_cast<std::int64_t>(first / kWordBits));
      message.insert(message.end(), bits.begin(), bits.end());
    }
  }
}

}  // namespace

void Reducer::add(Unit& unit, UnitGradients::MakeGradient make_gradient) {
  units_.emplace(unit.id(), UnitGradients(unit, *memory_, recycler_, std::move(make_gradient)));
}

bool Reducer::needs_more(std::optional<UnitId> unit) const {
  if (unit) {
    return units_.contains(*unit) && units_.at(*unit).needs_more();
  }
  return std::ranges::any_of(std::views::values(units_), &UnitGradients::needs_more);
}

void Reducer::follow_vote(bool any_needs_more, bool all_step_in_backward) {
  all_step_ = all_step_in_backward;
  if (any_needs_more) {
    for (auto& [id, gradients] : units_) {
      gradients.select({});
    }
  }
}

void Reducer::reduce(const Unit& unit, bool is_partial, const Exchange& exchange) {
  advance();
  if (is_in_flight(unit)) {  // A later stage still writes to what this one would add to.
    finish_all();
  }
  working_on_(unit);
  const Tracer::Span span(*tracer_, Tracer::Activity::Reduce, unit.label());
  auto last = all_step_ && !is_partial ? agree_if_last(unit, exchange) : std::nullopt;
  in_flight_.push_back({Reduction(of(unit), *memory_, is_partial, in_backward_), std::move(last)});
  ++count_;
}

// A rank that only follows the others here may come to the unit later. So if any is not sure, the
// unit waits for the end of backward.
std::optional<std::vector<Reducer::Arrival>> Reducer::agree_if_last(const Unit& unit,
                                                                    const Exchange& exchange) {
  const UnitGradients& gradients = of(unit);
  const bool is_last = in_backward_ && unit.settings().early && unit.reduction() == Need::Reduce &&
                       !gradients.has_unselected_gradient() &&
                       (has_all_gradients_ || gradients.is_complete());
  Message own;
  append_arrivals(gradients, own);
  own.push_back(is_last ? 1 : 0);
  std::vector<Message> messages = exchange(own);
  if (std::ranges::any_of(messages, [](const Message& each) { return each.back() == 0; })) {
    return std::nullopt;
  }
  std::ranges::for_each(messages, &Message::pop_back);
  std::vector<Arrival> arrivals = merge(messages).arrivals;
  for (const Arrival& arrival : arrivals) {
    gradients.unit()[arrival.index].is_final = true;
  }
  return arrivals;
}

void Reducer::finish_early(Unit& unit, const std::vector<Arrival>& arrivals) {
  UnitGradients& gradients = of(unit);
  Finished& finished = finished_.emplace_back(Finished{unit.id(), {}, {}});
  for (const Arrival& arrival : arrivals) {
    gradients.note_arrival(arrival.index);
    gradients.publish(arrival.index, arrival.is_hooked, finished.hooked);
    if (const at::Tensor shard = unit[arrival.index].shard.lock(); shard.defined()) {
      finished.shards.push_back(shard);
    }
  }
  gradients.forget_arrivals();
}

std::optional<Reducer::Finished> Reducer::take_finished() {
  if (finished_.empty()) {
    return std::nullopt;
  }
  Finished first = std::move(finished_.front());
  finished_.pop_front();
  return first;
}

void Reducer::advance() {
  for (auto each = in_flight_.begin(); each != in_flight_.end();) {
    auto& [reduction, last] = *each;
    working_on_(reduction.unit());
    const Tracer::Span span(*tracer_, Tracer::Activity::AwaitReduction, reduction.unit().label());
    const bool has_ended = reduction.advance(in_backward_);
    if (has_ended && last && in_backward_) {
      finish_early(reduction.unit(), *last);
    }
    each = has_ended ? in_flight_.erase(each) : std::next(each);
  }
}

void Reducer::finish_all() {
  while (!in_flight_.empty()) {
    advance();
  }
}

bool Reducer::is_in_flight(const Unit& unit, bool only_partial) const {
  return std::ranges::any_of(in_flight_, [&](const InFlight& each) {
    return &each.reduction.unit() == &unit && (!only_partial || each.reduction.is_partial());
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
    append_arrivals(gradients, message);
  }
  return message;
}

void Reducer::begin_pass() {
  for (auto& [id, gradients] : units_) {
    if (!gradients.unit().is_dropped) {
      gradients.begin_pass();
    }
  }
  in_backward_ = true;
  has_all_gradients_ = false;
}

Reducer::Merged Reducer::merge(const std::vector<Message>& messages) const {
  std::map<std::int64_t, std::array<std::uint64_t, kArrivalWords - 1>> anywhere;
  for (const Message& message : messages) {
    for (std::size_t i = 0; i < message.size(); ++i) {
      if (const std::size_t word = i % kArrivalWords; word > 0) {
        anywhere[message[i - word]].at(word - 1) |= static_cast<std::uint64_t>(message[i]);
      }
    }
  }
  Merged merged;
  for (const auto& [group, words] : anywhere) {
    const auto [arrived, hooks, trains] = words;
    const auto unit = units_.find(static_cast<UnitId>(group / kGroupsPerUnit));
    const std::size_t size = unit == units_.end() ? 0 : unit->second.unit().size();
    const std::size_t first = static_cast<std::size_t>(group % kGroupsPerUnit) * kWordBits;
    for (std::size_t index = first; index < std::min(first + kWordBits, size); ++index) {
      const auto is_set = [&](std::uint64_t bits) { return ((bits >> (index - first)) & 1U) != 0; };
      merged.trains.try_emplace(unit->first, size).first->second[index] = is_set(arrived | trains);
      // A final one gets its `.grad` when its last reduction ends. A message may be older than
      // that.
      if (is_set(arrived) && !unit->second.unit()[index].is_final) {
        merged.arrivals.push_back({unit->first, index, is_set(hooks)});
      }
    }
  }
  return merged;
}

void Reducer::note_arrivals(const std::vector<Message>& arrivals) {
  Merged merged = merge(arrivals);
  arrivals_ = std::move(merged.arrivals);
  for (const Arrival& arrival : arrivals_) {
    units_.at(arrival.unit).note_arrival(arrival.index);
  }
  for (auto& [unit, trains] : merged.trains) {
    units_.at(unit).select(std::move(trains));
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
  recycler_ = {};
  return hooked;
}

void Reducer::abandon_pass() {
  stop_pass();
  finished_.clear();
  recycler_ = {};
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

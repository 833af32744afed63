#include "runtime/gatherer.h"

#include <utility>

namespace fsdp::detail {

struct Gatherer::Copy {
  Copy(Gauge& resident, std::int64_t bytes, std::int64_t number)
      : resident(&resident), bytes(bytes), number(number) {
    resident.add(bytes);
  }
  ~Copy() { resident->add(-bytes); }
  Copy(const Copy&) = delete;
  Copy& operator=(const Copy&) = delete;

  [[nodiscard]] const Buffer* full() const { return gathered ? gathered.get() : source.get(); }

  Gauge* resident;
  std::int64_t bytes;
  std::int64_t number;
  std::shared_ptr<Buffer> source;
  Lease gathered;  // Null if one rank's shard is the whole.
  Pending pending;
};

void Gatherer::gather(const Unit& unit) {
  constexpr int kNanBits = 0xff;
  const Layout& layout = unit.layout();
  auto copy = std::make_shared<Copy>(memory_->ledger().resident, layout.full_bytes(), ++count_);
  copy->source = unit.flat_shard;
  if (!copy->source) {
    // The route still lists a unit that this rank has dropped. A peer that reads this copy learns
    // of it at the next vote, and until then computes NaN.
    copy->source = memory_->allocate(layout.shard_bytes());
    copy->source->bytes().fill_(kNanBits);
  }
  if (!transport_->is_local()) {
    copy->gathered = memory_->lease(layout.full_bytes());
    copy->pending =
        transport_->all_gather(unit.segments_in(*copy->gathered), unit.pieces_in(*copy->source));
  }
  states_[unit.id()].latest = std::move(copy);
}

void Gatherer::release(const Unit& unit) {
  State& state = states_[unit.id()];
  if (state.latest) {
    state.latest->pending.wait();  // A copy that this rank never read may still be arriving.
    state.latest.reset();
  }
  unbind_if_idle(unit, state);
}

void Gatherer::pin(const Unit& unit) {
  State& state = states_[unit.id()];
  if (!state.bound) {
    TORCH_INTERNAL_ASSERT(state.latest, unit.label(), " is not resident");
    state.latest->pending.wait();
    state.bound = state.latest;
    state.last_read = state.bound->number;
    unit.bind(state.bound->full());
  }
  ++state.pins;
}

void Gatherer::unpin(const Unit& unit) {
  State& state = states_[unit.id()];
  --state.pins;
  unbind_if_idle(unit, state);
}

void Gatherer::set_held(const Unit& unit, bool held) {
  if (const auto found = states_.find(unit.id()); found != states_.end()) {
    found->second.held = held;
    unbind_if_idle(unit, found->second);
  }
}

void Gatherer::unbind_if_idle(const Unit& unit, State& state) {
  if (state.bound && state.bound != state.latest && state.pins == 0 && !state.held) {
    unit.bind(nullptr);
    state.bound.reset();
  }
}

void Gatherer::forget(const Unit& unit) {
  set_held(unit, false);
  if (bound(unit) == nullptr) {
    states_.erase(unit.id());
  }
}

const Gatherer::State& Gatherer::state_of(const Unit& unit) const {
  static const State never_gathered;
  const auto found = states_.find(unit.id());
  return found == states_.end() ? never_gathered : found->second;
}

bool Gatherer::is_held(const Unit& unit) const {
  return state_of(unit).held;
}

const Buffer* Gatherer::bound(const Unit& unit) const {
  const State& state = state_of(unit);
  return state.bound ? state.bound->full() : nullptr;
}

std::int64_t Gatherer::last_read(const Unit& unit) const {
  return state_of(unit).last_read;
}

}  // namespace fsdp::detail

#include "collectives/gatherer.h"

#include <algorithm>
#include <utility>

#include "compat/dispatch.h"
#include "param/blocks.h"

namespace fsdp::detail {

std::pair<at::Tensor, at::Tensor> common_rows(const Unit& unit, std::size_t index,
                                              const at::Tensor& rows, RowSpan span,
                                              const at::Tensor& span_bytes) {
  Box own = unit[index].own;
  Box all = unit[index].all;
  const std::int64_t first = std::max(span.first, own.origin[0]);
  const std::int64_t count = std::min(span.end, own.origin[0] + own.sizes[0]) - first;
  if (count <= 0 || own.cells() == 0) {
    return {span_bytes.narrow(0, 0, 0), span_bytes.narrow(0, 0, 0)};
  }
  all.sizes[0] = span.end - span.first;
  const auto cells_of = [width = span_bytes.numel() / all.cells()](const at::Tensor& tensor,
                                                                   const Box& box) {
    return compat::tensor_over(tensor.storage(), tensor.storage_offset() * tensor.element_size(),
                               at::kByte, box.with_cells_of(width));
  };
  const at::Tensor ours = cells_of(rows, own).narrow(0, first - own.origin[0], count);
  own.origin[0] = first - span.first;
  own.sizes[0] = count;
  return {ours, own.in(cells_of(span_bytes, all))};
}

namespace {

// An all-gather leaves a parameter's blocks end to end.
Pending with_blocks_in_place(Pending gathering, const Unit& unit, const Buffer& full) {
  for (std::size_t index = 0; index < unit.size(); ++index) {
    if (is_reordered(unit[index])) {
      gathering.then([&unit, &full, index] {
        const at::Tensor whole = unit.gathered().whole_in(full, index);
        const at::Tensor blocks = in_block_order(whole, unit[index]);
        blocks.copy_(whole.clone().view(blocks.sizes()));
      });
    }
  }
  return gathering;
}

}  // namespace

struct Gatherer::Copy {
  Copy(Gauge& resident, std::int64_t bytes, std::int64_t number)
      : resident(&resident), bytes(bytes), number(number) {
    resident.add(bytes);
  }
  ~Copy() { resident->add(-bytes); }
  Copy(const Copy&) = delete;
  Copy& operator=(const Copy&) = delete;

  [[nodiscard]] PendingDigest digest() const {
    return PendingDigest(gathered->view(0, at::kByte, {bytes}));
  }
  [[nodiscard]] const Buffer* full() const { return gathered ? gathered.get() : source.get(); }

  Gauge* resident;
  std::int64_t bytes;
  std::int64_t number;  // 0 for a copy of the caller's own.
  std::shared_ptr<Buffer> source;
  Lease gathered;  // Null if one rank's shard is the whole.
  Pending pending;
};

void Gatherer::gather(const Unit& unit) {
  const Tracer::Span span(*tracer_, Tracer::Activity::Gather, unit.label());
  State& state = states_[unit.id()];
  auto copy = std::make_shared<Copy>(memory_->counters().resident,
                                     unit.gathered().layout().full_bytes(), ++count_);
  start(unit, state, *copy);
  state.latest = std::move(copy);
}

void Gatherer::start(const Unit& unit, const State& state, Copy& copy) {
  Transport& transport = state.part ? *unit.groups().after_forward : *unit.groups().shards;
  const std::int64_t own_bytes = copy.bytes / transport.size();
  copy.source = rows_to_send(unit);
  if (state.part) {
    copy.gathered = memory_->lease(copy.bytes, Use::Gathered);
    copy.pending = transport.all_gather({copy.gathered->view(0, at::kByte, {copy.bytes})},
                                        {state.part->view(0, at::kByte, {own_bytes})});
  } else if (!transport.is_local() || unit.is_converted() || unit.is_offloaded()) {
    copy.gathered = memory_->lease(copy.bytes, Use::Gathered);
    copy.pending = fill(unit, *copy.source, *copy.gathered);
  }
}

// The one copy that a cast or an offload needs goes to this rank's place in the result.
Pending Gatherer::fill(const Unit& unit, const Buffer& flat_shard, const Buffer& full) {
  Transport& transport = *unit.groups().shards;
  const Form& form = unit.gathered();
  const Tensors stored = unit.stored().pieces_in(flat_shard);
  if (!unit.is_converted() && !unit.is_offloaded()) {
    return with_blocks_in_place(transport.all_gather(form.segments_in(full), stored), unit, full);
  }
  const PackedForm* const sent = unit.sent();
  const Lease packed = sent != nullptr ? memory_->lease(sent->bytes(), Use::Gathered) : nullptr;
  const at::Tensor bytes = packed ? packed->view(0, at::kByte, {sent->bytes()}) : at::Tensor();
  Pending pending;
  const auto copy_and_gather = [&] {
    for (std::size_t index = 0; packed && index < unit.size(); ++index) {
      sent->pack_own(bytes, index, unit.stored().shard_in(flat_shard, index));
    }
    const Tensors own = packed ? Tensors{bytes.view({transport.size(), -1})[transport.rank()]}
                               : form.own_pieces_in(full);
    copy_pieces(packed ? Tensors() : own, stored);
    if (!transport.is_local()) {
      pending = transport.all_gather(packed ? Tensors{bytes} : form.segments_in(full), own);
    }
  };
  if (unit.is_offloaded()) {
    Streams& streams = memory_->streams();
    const auto uploaded = streams.copy(Direction::ToDevice, copy_and_gather);
    pending.then([uploaded, &streams] { uploaded->wait(streams.current()); });
  } else {
    copy_and_gather();
  }
  if (packed) {
    pending.then([packed, bytes, &unit, &full] {
      for (std::size_t index = 0; index < unit.size(); ++index) {
        unit.sent()->unpack_whole(bytes, index, unit.gathered().whole_in(full, index));
      }
    });
  }
  return with_blocks_in_place(std::move(pending), unit, full);
}

// A unit that this rank has dropped has its rows on the host, or none if no peer needs them.
std::shared_ptr<Buffer> Gatherer::rows_to_send(const Unit& unit) {
  const std::shared_ptr<Buffer>& kept = unit.flat_shard;
  if (kept && (unit.is_offloaded() || kept->counted().request().place == Place::Device)) {
    return kept;
  }
  auto rows = memory_->allocate(unit.layout().shard_bytes(), Use::Gathered, unit.place());
  kept ? rows->bytes().copy_(kept->bytes()) : rows->bytes().zero_();
  return rows;
}

void Gatherer::release(const Unit& unit) {
  State& state = states_[unit.id()];
  free_latest(unit, state,
              /*keep_part=*/!state.part && unit.groups().after_forward != nullptr &&
                  unit.gathered().layout().full_bytes() > 0);
}

void Gatherer::free_latest(const Unit& unit, State& state, bool keep_part) {
  if (state.latest) {
    if (!state.latest->pending.is_done()) {  // This rank never read it.
      const Tracer::Span span(*tracer_, Tracer::Activity::AwaitGather, unit.label());
      state.latest->pending.wait();
    }
    if (keep_part) {
      const Transport& group = *unit.groups().after_forward;
      const std::int64_t bytes = state.latest->bytes / group.size();
      state.part = memory_->lease(bytes, Use::Gathered);
      state.part->view(0, at::kByte, {bytes})
          .copy_(state.latest->full()->view(group.rank() * bytes, at::kByte, {bytes}));
    }
    state.latest.reset();
  }
  follow_holds(unit, state);
}

void Gatherer::finish(const Unit& unit) {
  if (const State& state = state_of(unit); state.latest) {
    state.latest->pending.wait();  // Only on CPUs: NCCL has run it before the unit's reduction.
  }
}

void Gatherer::pin(const Unit& unit) {
  State& state = states_[unit.id()];
  if (!state.bound) {
    TORCH_INTERNAL_ASSERT(state.latest, unit.label(), " is not resident");
    const Tracer::Span span(*tracer_, Tracer::Activity::AwaitGather, unit.label());
    state.latest->pending.wait();
    state.bound = state.latest;
    unit.bind(state.bound->full());
  }
  ++state.pins;
}

void Gatherer::unpin(const Unit& unit) {
  State& state = states_[unit.id()];
  --state.pins;
  follow_holds(unit, state);
}

void Gatherer::pin_to(const Unit& unit, Lease full) {
  State& state = states_[unit.id()];
  state.bound = std::make_shared<Copy>(memory_->counters().resident,
                                       unit.gathered().layout().full_bytes(), 0);
  state.bound->gathered = std::move(full);
  unit.bind(state.bound->full());
  ++state.pins;
  follow_holds(unit, state);
}

void Gatherer::hold(const Unit& unit, Holder holder) {
  State& state = states_[unit.id()];
  state.unsharded |= holder == Holder::Unshard;
  state.calls += holder == Holder::Call ? 1 : 0;
  follow_holds(unit, state);
  // A kernel that writes in a call does so in all, and a look at each would slow every step down.
  constexpr std::int64_t kCallsPerLook = 1024;
  const bool is_sampled = holder == Holder::Unshard || state.holds++ % kCallsPerLook < 2;
  const bool looks = watching_ == Watching::Some ? is_sampled : watching_ == Watching::All;
  if (looks && !state.watched && state.bound->gathered && state.bound->number != 0 &&
      !memory_->device().is_meta()) {
    state.watched = {.unit = unit.label(), .before = state.bound->digest()};
    watched_.insert(unit.id());
  }
}

void Gatherer::compare(const State& state) {
  if (state.watched) {
    compared_.push_back({state.watched->unit, state.watched->before, state.bound->digest()});
  }
}

void Gatherer::stop_watching(const Unit& unit) {
  State& state = states_[unit.id()];
  compare(state);
  state.watched.reset();
  watched_.erase(unit.id());
}

std::optional<std::string> Gatherer::take_lost_write(bool waits) {
  if (waits) {
    for (const UnitId unit : watched_) {
      compare(states_.at(unit));
    }
  }
  while (!compared_.empty() && (waits || compared_.front().after.is_ready())) {
    const Watched watched = std::move(compared_.front());
    compared_.pop_front();
    if (watched.before.get() != watched.after.get()) {
      compared_.clear();
      for (const UnitId unit : std::exchange(watched_, {})) {
        states_.at(unit).watched.reset();
      }
      return watched.unit;
    }
  }
  return std::nullopt;
}

void Gatherer::let_go(const Unit& unit, Holder holder) {
  if (const auto found = states_.find(unit.id()); found != states_.end()) {
    State& state = found->second;
    state.unsharded &= holder != Holder::Unshard;
    state.calls -= holder == Holder::Call && state.calls > 0 ? 1 : 0;
    follow_holds(unit, state);
  }
}

void Gatherer::expire(const Unit& unit, bool for_a_write) {
  State& state = states_[unit.id()];
  if (for_a_write) {
    interrupted_.insert(interrupted_.end(), state.calls, unit.id());
  } else {
    std::erase(interrupted_, unit.id());
  }
  state.unsharded = false;
  state.calls = 0;
  if (!state.latest) {  // Else it is kept after backward, and may be on its way from the parts.
    state.part.reset();
  }
  follow_holds(unit, state);
}

void Gatherer::drop(Unit& unit) {
  for (const Unit* const each : {&unit, &unit.exact()}) {
    State& state = states_[each->id()];
    state.unsharded = false;
    state.calls = 0;
    follow_holds(*each, state);
    if (each->groups().after_forward == nullptr) {  // Else the peers may need a part of the copy.
      free_latest(*each, state, /*keep_part=*/false);
    }
  }
  std::shared_ptr<Buffer> rows = unit.groups().shards->size() > 1 ? unit.flat_shard : nullptr;
  if (rows && !rows->bytes().is_cpu()) {
    rows = memory_->allocate(rows->size(), Use::Shards, Place::Host);
    rows->bytes().copy_(unit.flat_shard->bytes());
  }
  unit.flat_shard = unit.exact().flat_shard = rows;
}

void Gatherer::forget(const Unit& unit) {
  expire(unit);
  if (bound(unit) == nullptr) {
    states_.erase(unit.id());
  }
}

void Gatherer::follow_holds(const Unit& unit, State& state) {
  const bool is_lent = state.bound && state.bound->number == 0 && state.pins > 0;
  const bool is_open = state.unsharded || state.calls > 0 || is_lent;
  if (std::exchange(state.is_open, is_open) != is_open) {
    unit.add_users(is_open ? 1 : -1);
    stop_watching(unit);
  }
  if (state.bound && state.bound != state.latest && state.pins == 0 && !is_open) {
    unit.bind(nullptr);
    state.bound.reset();
  }
}

const Gatherer::State& Gatherer::state_of(const Unit& unit) const {
  static const State never_gathered;
  const auto found = states_.find(unit.id());
  return found == states_.end() ? never_gathered : found->second;
}

bool Gatherer::is_held(const Unit& unit) const {
  const State& state = state_of(unit);
  return state.unsharded || state.calls > 0 || (state.bound && state.bound->number == 0);
}

const Buffer* Gatherer::bound(const Unit& unit) const {
  const State& state = state_of(unit);
  return state.bound ? state.bound->full() : nullptr;
}

std::int64_t Gatherer::number_of(const Unit& unit) const {
  return state_of(unit).bound->number;
}

}  // namespace fsdp::detail

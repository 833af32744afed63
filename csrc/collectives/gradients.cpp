#include "collectives/gradients.h"

#include <ATen/Parallel.h>
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/full.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/scalar_tensor.h>

#include <algorithm>
#include <utility>

#include "collectives/async_result.h"
#include "compat/autograd.h"
#include "compat/dispatch.h"
#include "compat/leaves.h"
#include "param/blocks.h"
#include "param/managed.h"
#include "param/rows.h"
#include "support/fail.h"
#include "support/hash.h"

namespace fsdp::detail {
namespace {

constexpr std::int64_t kLargeGradient = 131'072;

// A double for a float would be converted by an operator of its own, for each gradient.
const at::Tensor& factor_for(at::ScalarType dtype, double scale) {
  thread_local at::Tensor factor;
  thread_local std::pair<at::ScalarType, double> made_for;
  if (std::exchange(made_for, {dtype, scale}) != std::pair(dtype, scale)) {
    factor = at::scalar_tensor(scale, dtype == at::kFloat ? at::kFloat : at::kDouble);
    factor.unsafeGetTensorImpl()->set_wrapped_number(true);
  }
  return factor;
}

// One pass over the memory. A number as the factor would make the product round in the source's
// dtype, so a wider target takes a tensor that has a say in the promotion.
void copy_scaled(at::Tensor target, const at::Tensor& source, double scale) {
  const at::ScalarType widest = c10::promoteTypes(target.scalar_type(), source.scalar_type());
  if (scale == 1) {
    target.copy_(source);
  } else if (widest == source.scalar_type()) {
    at::mul_out(target, source, factor_for(widest, scale));
  } else {
    target = target.unsqueeze(0);
    at::mul_out(target, source.unsqueeze(0), at::full({1}, scale, source.options().dtype(widest)));
  }
}

}  // namespace

Tensors differentiable(Tensors segments) {
  std::erase_if(segments, [](const at::Tensor& segment) {
    return !segment.is_floating_point() && !segment.is_complex();
  });
  return segments;
}

void add_pieces(const Tensors& totals, const Tensors& terms) {
  if (!totals.empty()) {
    at::_foreach_add_(totals, terms);
  }
}

UnitGradients::UnitGradients(Unit& unit, Memory& memory, Recycler& recycler,
                             MakeGradient make_gradient)
    : unit_(&unit),
      memory_(&memory),
      recycler_(&recycler),
      make_gradient_(std::move(make_gradient)),
      slots_(unit.size()) {
  std::vector<bool> trains(unit.size());
  for (std::size_t i = 0; i < unit.size(); ++i) {
    trains[i] = !unit[i].starts_frozen;
  }
  select(std::move(trains));
}

void UnitGradients::select(std::vector<bool> trains) {
  trains.resize(slots_.size(), true);
  if (std::exchange(selection_, trains) == trains) {
    return;
  }
  auto packed = PackedGradients::of(*unit_, std::move(trains));
  if (!packed && !packed_) {
    return;
  }
  const Lease before = std::move(input_);
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    if (std::exchange(slots_[i].in_input, false)) {
      slots_[i].unselected = input_form().whole_in(*before, i);
    }
  }
  packed_ = std::move(packed);
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    if (slots_[i].unselected.defined()) {
      add_to_input(i, std::exchange(slots_[i].unselected, {}), 1);
    }
  }
}

bool UnitGradients::is_selected(std::size_t index) const {
  return !packed_ || packed_->sent.carries(index) || (*unit_)[index].whole_bytes() == 0;
}

bool UnitGradients::has_unselected_gradient() const {
  return std::ranges::any_of(slots_, [](const Slot& slot) { return slot.unselected.defined(); });
}

bool UnitGradients::needs_more() const {
  for (std::size_t i = 0; packed_ && i < slots_.size(); ++i) {
    if (!is_selected(i) && !(*unit_)[i].decoded &&
        (shard_if_trained(i).defined() || slots_[i].unselected.defined())) {
      return true;
    }
  }
  return false;
}

void UnitGradients::open_input() {
  if (!input_) {
    input_ = memory_->lease(input_form().layout().full_bytes());
  }
}

at::Tensor UnitGradients::new_gradient(std::size_t index) {
  const std::int64_t bytes = (*unit_)[index].own_rows * (*unit_)[index].extent().row_bytes;
  return make_gradient_(index, memory_->allocate_private({bytes, Use::Gradients, unit_->place()}),
                        0);
}

// The program may have assigned a whole tensor, of which each rank then keeps its rows.
at::Tensor& UnitGradients::grad_of(const at::Tensor& shard, std::size_t index) {
  at::Tensor& grad = shard.mutable_grad();
  const Managed* const managed = find_sharded(shard);
  if (managed != nullptr && grad.defined() && find_sharded(grad) == nullptr) {
    wait_for_values(grad);
    const at::Tensor whole = std::exchange(grad, new_gradient(index)).to_dense();
    rows_of(grad).copy_(own_rows_of(whole, *managed));
    set_history(grad, digest_of(whole));
  }
  return grad;
}

bool UnitGradients::take(std::size_t index, const at::Tensor& gradient, double divisor) {
  Slot& slot = slots_[index];
  if (graph_task_ != compat::graph_task_id()) {
    count_awaited();
  }
  // Dividing first costs nothing beyond the copy, and keeps a half-precision sum in range.
  scale_ = 1 / divisor;
  if (!is_selected(index)) {
    const at::Tensor divided = gradient.to_dense().to(unit_->reduced().dtype(index)).mul(scale_);
    slot.unselected = slot.unselected.defined() ? slot.unselected.add(divided) : divided;
  } else if (!hold(index, gradient) && !copy_directly(index, gradient)) {
    add_to_input(index, gradient, scale_);
  }
  slot.arrived = true;
  return --awaited_ == 0;
}

// With a pool the input exists anyway, and the gradient is still in the cache. A keyed
// gradient may lose its memory before the reduction.
bool UnitGradients::hold(std::size_t index, const at::Tensor& gradient) {
  Slot& slot = slots_[index];
  if (memory_->has_pool() || input_ || slot.held || !unit_->reduction() || gradient.is_sparse() ||
      compat::is_keyed(gradient)) {
    return false;
  }
  slot.held = memory_->adopt(gradient);
  return true;
}

// A peer has just read the input, so an operator's stores would be slow, as is setting one up for a
// small gradient. But it would share a large one among threads.
bool UnitGradients::copy_directly(std::size_t index, const at::Tensor& gradient) {
  const at::ScalarType dtype = unit_->reduced().dtype(index);
  const BackendTraits& backend = unit_->groups().world->traits();
  if (!backend.can_sum(dtype, dtype) || slots_[index].in_input || is_reordered((*unit_)[index]) ||
      !compat::is_plain_memory(gradient) || gradient.scalar_type() != dtype ||
      (gradient.numel() > kLargeGradient && at::get_num_threads() > 1)) {
    return false;
  }
  open_input();
  backend.copy_for_peers(gradient, scale_, input_->at(input_form().layout().full_offset(index)));
  slots_[index].in_input = true;
  return true;
}

void UnitGradients::add_to_input(std::size_t index, const at::Tensor& gradient, double scale) {
  const bool adds = std::exchange(slots_[index].in_input, true);
  open_input();
  at::Tensor target = input_form().whole_in(*input_, index);
  at::Tensor source = gradient;
  if (const Parameter& parameter = (*unit_)[index]; is_reordered(parameter)) {
    source = in_block_order(gradient.to_dense(), parameter);
    target = target.view(source.sizes());
  }
  if (adds || source.is_sparse()) {
    (adds ? target : target.zero_()).add_(source, scale);
  } else {
    copy_scaled(target, source, scale);
  }
}

void UnitGradients::count_awaited() {
  graph_task_ = compat::graph_task_id();
  awaited_ = 0;
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    const at::Tensor handle = (*unit_)[i].handle.lock();
    awaited_ += handle.defined() ? compat::expected_gradients(handle) : 0;
  }
}

bool UnitGradients::has_input() const {
  return input_ || has_unselected_gradient() ||
         std::ranges::any_of(slots_, [](const Slot& slot) { return !!slot.held; });
}

bool UnitGradients::is_complete() const {
  return graph_task_ != compat::kNoGraphTask && awaited_ == 0 && !has_unselected_gradient();
}

Lease UnitGradients::close_input(bool in_backward, Lease room) {
  if (!in_backward || !has_input()) {
    Lease zeros = room ? room : memory_->lease(input_form().layout().full_bytes());
    zeros->view(0, at::kByte, {input_form().layout().full_bytes()}).zero_();
    return zeros;
  }
  if (!input_) {
    input_ = std::move(room);
  }
  open_input();
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    if (const Lease held = std::move(slots_[i].held)) {
      add_to_input(i, held->bytes(), scale_);
    }
    if (!std::exchange(slots_[i].in_input, false)) {
      input_form().whole_in(*input_, i).zero_();
    }
  }
  // Stale bytes could read as NaN, to a hook or to NCCL's optional check.
  for (const Gap& gap : input_form().layout().gaps()) {
    input_->view(gap.offset, at::kByte, {gap.bytes}).zero_();
  }
  return std::move(input_);
}

std::shared_ptr<Buffer> UnitGradients::stage_flat() {
  const Unit& unit = *unit_;
  for (std::size_t i = 0; i < unit.size(); ++i) {
    const at::Tensor shard = unit[i].shard.lock();
    if (!shard.defined() || !shard.requires_grad() || shard.grad().defined() ||
        slots_[i].staged.defined()) {
      return nullptr;
    }
  }
  const Request request{unit.layout().shard_bytes(), Use::Gradients, unit.place()};
  std::shared_ptr<Buffer> flat;
  if (unit.settings().early) {  // A step will soon free it, for the next unit.
    flat_.reset();
    flat = recycler_->take(*memory_, request);
  } else {
    flat = flat_.use_count() == 1 ? flat_
                                  : memory_->allocate(request.bytes, request.use, request.place);
    flat_ = memory_->has_pool() ? flat : nullptr;
  }
  memory_->keep_if_captured(*flat);
  for (std::size_t i = 0; i < unit.size(); ++i) {
    slots_[i].staged = make_gradient_(i, flat, unit.rows(i).shard_offset);
  }
  return flat;
}

void UnitGradients::accumulate(const std::function<at::Tensor(std::size_t)>& result_of,
                               bool in_backward) {
  const Unit& unit = *unit_;
  Tensors totals;
  Tensors terms;
  for (std::size_t i = 0; i < unit.size(); ++i) {
    const at::Tensor shard = unit[i].shard.lock();
    if (!shard.defined() || !(shard.requires_grad() || unit[i].unreduced_gradient) ||
        is_consumed(shard.grad())) {
      continue;
    }
    const at::Tensor result = result_of(i);
    if (!result.defined()) {
      continue;
    }
    at::Tensor& staged = slots_[i].staged;
    if (staged.defined() || (in_backward && shard.grad().defined() && !slots_[i].was_hooked &&
                             !(shard.requires_grad() && compat::has_hooks(shard)))) {
      totals.push_back(rows_of(staged.defined() ? staged : grad_of(shard, i)));
      terms.push_back(result);
    } else {
      staged = new_gradient(i);
      rows_of(staged).copy_(result);
    }
  }
  add_pieces(totals, terms);
}

const Buffer& UnitGradients::partial() {
  if (!partial_now_) {
    partial_now_ = memory_->lease(unit_->reduced().layout().shard_bytes());
    partial_now_->bytes().zero_();
  }
  return *partial_now_;
}

std::vector<Lease> UnitGradients::take_partials() {
  std::vector<Lease> sums;
  for (Lease* const sum : {&partial_before_, &partial_now_}) {
    if (*sum) {
      sums.push_back(std::move(*sum));
    }
  }
  return sums;
}

bool UnitGradients::has_gradient(std::size_t index) const {
  return slots_[index].arrived || (*unit_)[index].unreduced_gradient;
}

at::Tensor UnitGradients::shard_if_trained(std::size_t index) const {
  at::Tensor shard = (*unit_)[index].shard.lock();
  return shard.defined() && shard.requires_grad() ? std::move(shard) : at::Tensor();
}

void UnitGradients::publish(std::size_t index, bool is_hooked,
                            std::vector<HookedGradient>& hooked) {
  Parameter& parameter = (*unit_)[index];
  Slot& slot = slots_[index];
  const at::Tensor shard = parameter.shard.lock();
  if (!shard.defined()) {
    return;
  }
  slot.was_hooked = is_hooked;
  at::Tensor& grad = grad_of(shard, index);
  const bool complete = unit_->reduction() == Need::Reduce;
  if (is_hooked && !complete) {
    hooked.push_back({shard, {}});
  } else if (is_hooked && slot.staged.defined()) {
    set_history(slot.staged, hash_together(0, passes_));
    hooked.push_back({shard, slot.staged, passes_});
    parameter.unreduced_gradient.reset();
    return;
  }
  // While sums are unreduced, a `.grad` of zeros lets the trap refuse it, and shows `zero_grad`.
  if (const auto flat = grad.defined() || slot.staged.defined() ? nullptr : stage_flat()) {
    flat->bytes().zero_();
  }
  if (!grad.defined() && !slot.staged.defined()) {
    grad = new_gradient(index);
    rows_of(grad).zero_();
  } else if (!grad.defined()) {
    grad = std::move(slot.staged);
  } else if (slot.staged.defined()) {
    rows_of(grad).add_(rows_of(slot.staged));
  }
  extend_history(grad, passes_);
  parameter.unreduced_gradient = complete ? std::nullopt : std::optional(WeakTensor(grad));
}

void UnitGradients::end_pass() {
  ++passes_;
  if (partial_now_ && partial_before_) {
    add_pieces(differentiable(unit_->reduced().pieces_in(*partial_now_)),
               differentiable(unit_->reduced().pieces_in(*partial_before_)));
  }
  if (partial_now_) {
    partial_before_ = std::move(partial_now_);
  }
  graph_task_ = compat::kNoGraphTask;
  forget_arrivals();
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    (*unit_)[i].is_final = false;
  }
}

void UnitGradients::forget_arrivals() {
  for (Slot& slot : slots_) {
    slot.arrived = false;
    slot.staged.reset();
  }
}

void UnitGradients::abandon_pass() {
  input_.reset();
  take_partials();
  graph_task_ = compat::kNoGraphTask;
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    slots_[i] = {};
    (*unit_)[i].is_final = false;
    slots_[i].lost = (*unit_)[i].unreduced_gradient.has_value();
  }
}

void UnitGradients::free() {
  abandon_pass();
  flat_.reset();
  selection_.reset();
}

void UnitGradients::follow_zero_grad() {
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    const Parameter& parameter = (*unit_)[i];
    if (!parameter.unreduced_gradient) {
      continue;
    }
    const at::Tensor unreduced = parameter.unreduced_gradient->lock();
    const at::Tensor shard = parameter.shard.lock();
    if (shard.defined() && (!unreduced.defined() || !shard.grad().is_same(unreduced))) {
      forget_unreduced(i);
    }
  }
}

void UnitGradients::clear(std::size_t index, bool set_to_none) {
  if (const at::Tensor shard = (*unit_)[index].shard.lock(); shard.defined()) {
    at::Tensor& grad = grad_of(shard, index);
    if (set_to_none) {
      grad.reset();
    } else {
      grad = grad.defined() && !is_consumed(grad) ? grad : new_gradient(index);
      rows_of(grad).zero_();
      set_history(grad, 0);
    }
    forget_unreduced(index);
  }
}

void UnitGradients::begin_pass() {
  follow_zero_grad();
  if (const auto lost = std::ranges::find_if(slots_, &Slot::lost); lost != slots_.end()) {
    fail_on(unit_->groups().world->rank(),
            "the unreduced gradient of '{}' was lost when a backward threw. Call zero_grad() and "
            "accumulate again.",
            unit_->name_of(lost - slots_.begin()));
  }
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    const at::Tensor shard = (*unit_)[i].shard.lock();
    const at::Tensor grad = shard.defined() ? shard.grad() : at::Tensor();
    if (is_consumed(grad)) {
      shard.mutable_grad().reset();
    } else if (grad.defined() &&
               (find_by_storage(grad) != nullptr ? !lie_alike(grad, shard)
                                                 : grad.sizes() != shard.sizes())) {
      fail_on(unit_->groups().world->rank(),
              "the .grad of '{}' was replaced by a tensor of shape {} that is neither whole nor "
              "cut as its shard is. Write to it with grad().copy_, or reset it with zero_grad() "
              "before the next backward.",
              unit_->name_of(i), c10::str(grad.sizes()));
    }
  }
}

void UnitGradients::forget_unreduced(std::size_t index) {
  (*unit_)[index].unreduced_gradient.reset();
  slots_[index] = {.staged = slots_[index].staged};  // What is staged is the next pass's.
  if (partial_before_) {
    unit_->reduced().shard_in(*partial_before_, index).zero_();
  }
  if (std::ranges::none_of(slots_, &Slot::in_input)) {
    input_.reset();
  }
}

}  // namespace fsdp::detail

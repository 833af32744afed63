// The engine during a backward pass: taking gradients, finishing, and recovering from a throw.

#include <algorithm>
#include <utility>

#include "compat/autograd.h"
#include "runtime/engine.h"
#include "runtime/managed.h"
#include "runtime/strays.h"
#include "support/fail.h"
#include "support/hash.h"

namespace fsdp::detail {
namespace {

std::size_t count_trained(const std::map<UnitId, std::shared_ptr<Unit>>& units) {
  std::size_t count = 0;
  for (const auto& [id, unit] : units) {
    for (std::size_t index = 0; index < unit->size() && unit->drops == 0; ++index) {
      const at::Tensor handle = (*unit)[index].handle.lock();
      count += handle.defined() && handle.requires_grad() ? 1 : 0;
    }
  }
  return count;
}

}  // namespace

void Engine::join_backward() {
  const Entry entry(*this);
  abandon_failed_backward();
  begin_backward();
}

void Engine::note_recorded_use(const Managed& handle) {
  const std::scoped_lock lock(mutex_);
  graphs_.note_use(handle.unit->primary()[handle.index]);
}

void Engine::take_gradient(Unit& unit, std::size_t index, const at::Tensor& gradient) {
  const Entry entry(*this);
  abandon_failed_backward();
  begin_backward();
  graphs_.note_graph();
  check_attached(unit, index, rank());
  await_if_deferred(gradient);
  if (gradient.requires_grad()) {
    fail_on(rank(),
            "backward with create_graph reached parameter '{}', but a reduced gradient is not "
            "differentiable. Use torch::autograd::grad on the module's member tensors.",
            unit.name_of(index));
  }
  if (reducer_.of(unit).take(index, gradient, joining_.divisor_of(unit)) && unit.reduction()) {
    require(unit, unit.reduction().value_or(Need::Reduce));
  }
}

void Engine::forget_unreduced(const Unit& unit, std::size_t index) {
  const Entry entry(*this);
  abandon_failed_backward();
  if (!unit.is_dropped) {
    reducer_.of(unit).forget_unreduced(index);
  }
}

void Engine::refuse_in_backward(const char* what) const {
  if (compat::graph_task_id() != compat::kNoGraphTask) {
    fail_on(rank(), "{} is not possible during backward", what);
  }
}

void Engine::set_sync(Unit& unit, bool ReduceSettings::* setting, bool value) {
  const std::scoped_lock lock(mutex_);
  refuse_in_backward("changing how gradients are reduced");
  unit.settings.*setting = value;
}

std::uint64_t Engine::mode() const {
  std::vector<std::int64_t> exceptions;
  for (const auto& [id, unit] : units_) {
    if (const auto need = unit->reduction(); need != Need::Reduce) {
      exceptions.push_back(Event{.need = need.value_or(Need::Reshard), .unit = id}.encode());
    }
  }
  return stable_hash(exceptions);
}

void Engine::begin_backward() {
  if (!pass_) {
    progress_.begin_step();
    joining_.start_backward(/*active=*/true);
    reducer_.begin_pass();
    auto pass = std::make_shared<int>();
    pass_ = pass;
    compat::at_end_of_backward(
        [self = shared_from_this(), pass = std::move(pass)] { self->end_backward(pass); });
  }
}

void Engine::end_backward(const std::shared_ptr<int>& pass) {
  const ThreadRule::Guest guest;  // Autograd calls this on whichever thread finishes last.
  run_hooks(close_pass(pass));
}

// A hook may read gradients or weights on one rank alone, so the others keep theirs until it ends.
void Engine::run_hooks(const Reducer::Hooked& hooked) {
  std::ranges::for_each(hooked.gradients, &HookedGradient::deliver);
  if (hooked.on_any_rank) {
    const Entry entry(*this);
    meet("waiting for the hooks on parameters to end");
  }
}

Reducer::Hooked Engine::close_pass(const std::shared_ptr<int>& pass) {
  const Entry entry(*this);
  if (!pass_ || pass_->lock() != pass) {
    fail_on(rank(),
            "this backward's gradients were discarded, because the model was used outside it while "
            "it ran. Only one thread at a time may use a sharded model.");
  }
  graphs_.note_graph();
  ended_task_ = compat::graph_task_id();
  return finish_pass();
}

Reducer::Hooked Engine::finish_pass() {
  for (const UnitId id : reducer_.unreduced()) {
    const std::shared_ptr<Unit> unit = units_.contains(id) ? units_.at(id) : nullptr;
    if (unit) {
      require(*unit, unit->reduction().value_or(Need::Reduce));
    }
  }
  Message own = reducer_.arrivals();
  own.push_back(
      joining_.is_open() ? 0 : graphs_.skipped_backwards([&] { return count_trained(units_); }));
  std::vector<Message> arrivals =
      meet(fmt::format("finishing backward\nno_sync and all-reduce settings with the digest {:x}",
                       mode()),
           own, Summons::FinishBackward);
  const auto skipped = [](const Message& message) { return message.back(); };
  if (const auto [least, most] = std::ranges::minmax_element(arrivals, {}, skipped);
      least->back() != most->back()) {
    start_again(fmt::format(
        "rank {} has run a forward with gradients and skipped its backward, and rank {} has not, "
        "so they are a step apart. To leave a batch out, call backward on a loss of zero, or use "
        "fsdp::join. Turn gradients off around a forward that needs none.",
        most - arrivals.begin(), least - arrivals.begin()));
  }
  std::ranges::for_each(arrivals, &Message::pop_back);
  if (const Tensors leaves = graphs_.finish(); size() > 1) {
    watch_strays(shared_from_this(), leaves);
  }
  pass_.reset();
  progress_.end_pass();
  tracer_.flush();
  joining_.finish_backward();
  auto hooked = communicate([&] { return reducer_.publish(arrivals); });
  release_copies(Occasion::EndOfBackward);
  return hooked;
}

// Autograd tells nobody when backward throws, so the next call finds out.
void Engine::abandon_failed_backward() {
  if (pass_ && (pass_->expired() || compat::graph_task_id() == compat::kNoGraphTask)) {
    recover();
  }
}

void Engine::recover() {
  pass_.reset();
  reducer_.stop_pass();
  graphs_.finish();
  meet("recovering from a backward that threw", {}, Summons::Recover);
  reducer_.abandon_pass();
  release_copies(Occasion::Reset);
}

}  // namespace fsdp::detail

#include <c10/util/ScopeExit.h>
#include <fsdp/optim.h>
#include <fsdp/step_in_backward.h>

#include <unordered_set>

#include "api/stepping_scope.h"
#include "engine/meeting.h"
#include "module/sharded_parameters.h"
#include "state/optim/adapters.h"
#include "support/fail.h"

namespace fsdp {
namespace detail {
namespace {

using Identities = std::unordered_set<const void*>;

Identities identities_of(const Tensors& tensors) {
  Identities identities;
  for (const at::Tensor& tensor : tensors) {
    identities.insert(tensor.unsafeGetTensorImpl());
  }
  return identities;
}

// Other parameters may have gradients too, from an earlier backward.
void step_only(torch::optim::Optimizer& optimizer, const Identities& chosen) {
  std::vector<Tensors> others;
  const auto swap_lists = [&] {
    for (std::size_t i = 0; i < others.size(); ++i) {
      std::swap(optimizer.param_groups()[i].params(), others[i]);
    }
  };
  for (const auto& group : optimizer.param_groups()) {
    std::ranges::copy_if(
        group.params(), std::back_inserter(others.emplace_back()),
        [&](const at::Tensor& p) { return chosen.contains(p.unsafeGetTensorImpl()); });
  }
  swap_lists();
  const auto restore = c10::make_scope_exit(swap_lists);
  optimizer.step();
}

}  // namespace

SteppingScope::SteppingScope(const torch::nn::Module& module, const Tensors& parameters,
                             BackwardPass::Step step) {
  const char* const name = by_language("StepInBackward", "step_in_backward");
  const ShardedParameters sharded = sharded_parameters(module, name);
  engine_ = sharded.engine;
  const Identities stepped = identities_of(parameters);
  Identities known;
  std::string purpose = fmt::format("entering {}{}\nan optimizer for ", name, sharded.description);
  for (const auto& [tensor, managed] : sharded.entries) {
    if (managed != nullptr) {
      known.insert(tensor.unsafeGetTensorImpl());
      purpose += stepped.contains(tensor.unsafeGetTensorImpl()) ? '1' : '0';
    }
  }
  for (const at::Tensor& parameter : parameters) {
    if (parameter.requires_grad() && !known.contains(parameter.unsafeGetTensorImpl())) {
      fail_on(
          engine_->rank(),
          "{}: the optimizer holds a tensor of shape {} that is no sharded entry of the "
          "module's parameters(). Give that an optimizer of its own, and step it after backward.",
          name, c10::str(parameter.sizes()));
    }
  }
  engine_->context().refuse_in_backward(name);
  {
    const std::scoped_lock lock(engine_->context().mutex());
    engine_->backward().set_step(std::move(step));
    for (const auto& [tensor, managed] : sharded.entries) {
      if (managed != nullptr) {
        (*managed->unit)[managed->index].steps_in_backward =
            stepped.contains(tensor.unsafeGetTensorImpl());
        if (!std::exchange(managed->unit->change_settings().early, true)) {
          units_.push_back(managed->unit);
        }
      }
    }
  }
  // Its vote tells the ranks that all of them step.
  auto undo = c10::make_scope_exit([this] { end(); });
  const Meeting meeting(*engine_, purpose);
  undo.release();
}

void SteppingScope::end() noexcept {
  const std::scoped_lock lock(engine_->context().mutex());
  engine_->backward().clear_step();
  for (const std::shared_ptr<Unit>& unit : units_) {
    unit->change_settings().early = false;
    for (std::size_t index = 0; index < unit->size(); ++index) {
      (*unit)[index].steps_in_backward = false;
    }
  }
}

}  // namespace detail

StepInBackward::StepInBackward(
    ModuleRef module,
    const std::vector<std::reference_wrapper<torch::optim::Optimizer>>& optimizers) {
  detail::Tensors parameters;
  for (const torch::optim::Optimizer& optimizer : optimizers) {
    // One that has an adapter keeps no state but each parameter's own.
    if (!detail::has_adapter(optimizer) ||
        dynamic_cast<const optim::Muon*>(&optimizer) != nullptr ||
        dynamic_cast<const optim::Adafactor*>(&optimizer) != nullptr) {
      detail::fail(
          "StepInBackward takes only optimizers that work element by element, and {} is not known "
          "to. Step it after backward. If it is your own, call fsdp::register_optimizer.",
          c10::demangle(typeid(optimizer).name()));
    }
    for (const auto& group : optimizer.param_groups()) {
      parameters.insert(parameters.end(), group.params().begin(), group.params().end());
    }
  }
  scope_ = std::make_shared<detail::SteppingScope>(
      *module, parameters, [optimizers](const detail::Tensors& shards) {
        for (torch::optim::Optimizer& optimizer : optimizers) {
          detail::step_only(optimizer, detail::identities_of(shards));
        }
      });
}

StepInBackward::StepInBackward(ModuleRef module, torch::optim::Optimizer& optimizer)
    : StepInBackward(module, std::vector{std::ref(optimizer)}) {}

}  // namespace fsdp

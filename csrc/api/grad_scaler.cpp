#include <ATen/ops/_amp_foreach_non_finite_check_and_unscale.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <fsdp/grad_scaler.h>

#include <cmath>
#include <limits>
#include <ranges>
#include <set>
#include <unordered_map>

#include "engine/meeting.h"
#include "param/rows.h"
#include "support/fail.h"

namespace fsdp {
namespace {

void check_scaler_options(const GradScalerOptions& options) {
  if (!std::isnormal(static_cast<float>(options.init_scale)) || options.init_scale < 0 ||
      !(options.growth_factor > 1) || !(options.backoff_factor > 0) ||
      options.backoff_factor >= 1 || options.growth_interval < 1) {
    detail::fail(
        "GradScaler has the scale {}, growth_factor {}, backoff_factor {} and growth_interval {}; "
        "expected a positive scale and interval, and 0 < backoff_factor < 1 < growth_factor",
        options.init_scale, options.growth_factor, options.backoff_factor, options.growth_interval);
  }
}

// A tied one only once.
detail::Tensors parameters_of(const torch::optim::Optimizer& optimizer) {
  detail::Tensors parameters;
  std::set<const void*> seen;
  for (const auto& group : optimizer.param_groups()) {
    std::ranges::copy_if(
        group.params(), std::back_inserter(parameters),
        [&](const at::Tensor& each) { return seen.insert(each.unsafeGetTensorImpl()).second; });
  }
  return parameters;
}

at::Tensor gradient_to_unscale(detail::Meeting& meeting, const detail::Engine& engine,
                               const at::Tensor& parameter) {
  const detail::Managed* const managed = detail::find_parameter(parameter);
  if (managed != nullptr && managed->engine.get() != &engine) {
    detail::fail("parameter '{}' is in another world than the GradScaler. Set its options' world.",
                 managed->name());
  }
  if (managed != nullptr) {
    meeting.require_reduced(*managed->unit, "GradScaler");
  }
  const at::Tensor& gradient = parameter.grad();
  if (!gradient.defined()) {
    return gradient;
  }
  detail::refuse_if_consumed(gradient, "GradScaler");
  if (gradient.scalar_type() == at::kHalf) {
    detail::fail(
        "GradScaler was given fp16 parameters, whose gradients would vanish once unscaled. Keep "
        "the "
        "model in fp32, and set mp_policy's param_dtype.");
  }
  detail::wait_for_values(gradient);
  detail::extend_history(gradient, 0);
  return gradient.is_sparse() ? gradient._values() : detail::rows_of(gradient);
}

}  // namespace

GradScaler::GradScaler(const GradScalerOptions& options)
    : options_(options),
      world_(options.world ? *options.world : init()),
      scale_(options.enabled ? options.init_scale : 1) {
  check_scaler_options(options);
}

at::Tensor GradScaler::scale(const at::Tensor& loss) const {
  // The default scale itself is beyond fp16.
  return options_.enabled ? loss.to(c10::promoteTypes(loss.scalar_type(), at::kFloat)).mul(scale_)
                          : loss;
}

void GradScaler::unscale(torch::optim::Optimizer& optimizer) {
  if (!options_.enabled) {
    return;
  }
  if (progress_.contains(&optimizer)) {
    detail::fail(
        "GradScaler has unscaled this optimizer's gradients already. Call update() first.");
  }
  detail::Meeting meeting(*world_.engine(),
                          fmt::format("unscaling gradients\nthe scale {}", scale_));
  std::unordered_map<c10::Device, std::map<at::ScalarType, detail::Tensors>> gradients;
  for (const at::Tensor& parameter : parameters_of(optimizer)) {
    const at::Tensor gradient = gradient_to_unscale(meeting, *world_.engine(), parameter);
    if (gradient.defined() && gradient.numel() > 0) {
      const at::Tensor real = gradient.is_complex() ? at::view_as_real(gradient) : gradient;
      gradients[real.device()][real.scalar_type()].push_back(real);
    }
  }
  const at::Tensor overflowed =
      at::zeros({1}, at::TensorOptions(world_.device()).dtype(at::kFloat));
  for (const auto& [device, by_dtype] : gradients) {
    at::Tensor found = at::zeros({1}, overflowed.options().device(device));
    const at::Tensor inverse = at::full({1}, 1 / scale_, found.options());
    for (const detail::Tensors& alike : std::views::values(by_dtype)) {
      at::_amp_foreach_non_finite_check_and_unscale_(alike, found, inverse);
    }
    overflowed.add_(found.to(overflowed.device()));
  }
  meeting.all_reduce(overflowed, c10d::ReduceOp::MAX);
  progress_[&optimizer] = {.overflowed = overflowed};
}

bool GradScaler::step(torch::optim::Optimizer& optimizer) {
  if (options_.enabled) {
    if (!progress_.contains(&optimizer)) {
      unscale(optimizer);
    }
    Progress& progress = progress_[&optimizer];
    if (std::exchange(progress.stepped, true)) {
      detail::fail("GradScaler has stepped this optimizer already. Call update() first.");
    }
    if (progress.overflowed.item<float>() > 0) {
      return false;
    }
  }
  optimizer.step();
  return true;
}

void GradScaler::update() {
  if (!options_.enabled) {
    return;
  }
  if (progress_.empty()) {
    detail::fail("GradScaler::update came with no step or unscale since the last one");
  }
  const bool overflowed = std::ranges::any_of(std::exchange(progress_, {}), [](const auto& each) {
    return each.second.overflowed.template item<float>() > 0;
  });
  good_steps_ = overflowed ? 0 : good_steps_ + 1;
  double next = overflowed ? scale_ * options_.backoff_factor : scale_;
  if (good_steps_ >= options_.growth_interval) {
    good_steps_ = 0;
    next *= options_.growth_factor;
  }
  // Its inverse must be a float too.
  constexpr double kSmallest = std::numeric_limits<float>::min();
  scale_ = next >= kSmallest && next <= 1 / kSmallest ? next : scale_;
}

Values GradScaler::state_dict() const {
  return {{"scale", scale_},
          {"growth_factor", options_.growth_factor},
          {"backoff_factor", options_.backoff_factor},
          {"growth_interval", options_.growth_interval},
          {"_growth_tracker", good_steps_}};
}

void GradScaler::load_state_dict(const Values& state) {
  if (!options_.enabled) {
    return;
  }
  const auto number = [&](const char* key) {
    const auto found = state.find(key);
    if (found == state.end() || !(found->second.isInt() || found->second.isDouble())) {
      detail::fail("GradScaler::load_state_dict: the state has no number '{}'", key);
    }
    return found->second.toScalar();
  };
  const GradScalerOptions loaded{.init_scale = number("scale").toDouble(),
                                 .growth_factor = number("growth_factor").toDouble(),
                                 .backoff_factor = number("backoff_factor").toDouble(),
                                 .growth_interval = number("growth_interval").toLong()};
  check_scaler_options(loaded);
  good_steps_ = number("_growth_tracker").toLong();
  options_ = loaded;
  scale_ = loaded.init_scale;
}

}  // namespace fsdp

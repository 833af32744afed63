#include <ATen/ops/_foreach_lerp.h>
#include <fsdp/ema.h>

#include <algorithm>
#include <unordered_set>

#include "state/model_state.h"
#include "state/session.h"

namespace fsdp {
namespace {

void require_same_layout(const detail::ModelState& average, const detail::ModelState& model) {
  const auto [ours, theirs] = std::ranges::mismatch(average.keys, model.keys);
  if (ours != average.keys.end() || theirs != model.keys.end()) {
    detail::fail("update_ema: the two models differ in their names or ties, first at '{}'",
                 (ours != average.keys.end() ? ours : theirs)->first);
  }
  for (std::size_t i = 0; i < model.items.size(); ++i) {
    const detail::Item& to = average.items[i];
    const detail::Item& from = model.items[i];
    if (to.type.sizes != from.type.sizes) {
      detail::fail("update_ema: '{}' is {} in the average, but {} in the model", to.name,
                   to.type.text(), from.type.text());
    }
    if (to.local.sizes() != from.local.sizes() ||
        (to.local.numel() > 0 && to.own() != from.own())) {
      detail::fail(
          "update_ema: the two models have different rows of '{}' on this rank. Give both the same "
          "units, mesh and dtypes.",
          to.name);
    }
  }
}

}  // namespace

void update_ema(ModuleRef average, ModuleRef model, double decay) {
  if (!(decay >= 0) || decay > 1) {
    detail::fail("update_ema: the decay is {}; expected one from 0 to 1", decay);
  }
  const detail::ModelState to = detail::sharded_model_state(*average, "update_ema");
  const detail::ModelState from = detail::sharded_model_state(*model, "update_ema");
  if (to.engine != from.engine) {
    detail::fail("update_ema: the two models are sharded in different worlds");
  }
  std::unordered_set<const c10::TensorImpl*> parameters;
  for (const at::Tensor& parameter : average->parameters()) {
    parameters.insert(parameter.unsafeGetTensorImpl());
  }
  detail::Session session(to.engine, fmt::format("calling update_ema\na decay of {}{}{}", decay,
                                                 to.description, from.description));
  session.peers().together([&] { require_same_layout(to, from); });
  session.finish_by_writing([&] {
    detail::Tensors averages;
    detail::Tensors news;
    for (std::size_t i = 0; i < to.items.size(); ++i) {
      const at::Tensor& target = to.items[i].local;
      const at::Tensor& source = from.items[i].local;
      to.items[i].tensor.unsafeGetTensorImpl()->bump_version();
      if (decay > 0 && parameters.contains(to.items[i].tensor.unsafeGetTensorImpl()) &&
          (target.is_floating_point() || target.is_complex())) {
        averages.push_back(target);
        news.push_back(source.to(target.device(), target.scalar_type()));
      } else {
        target.copy_(source);
      }
    }
    if (!averages.empty()) {
      at::_foreach_lerp_(averages, news, 1 - decay);
    }
  });
}

}  // namespace fsdp

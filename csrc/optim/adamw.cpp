#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>
#include <fsdp/optim.h>

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <span>

#include "compat/dispatch.h"
#include "compat/gpus.h"
#include "dispatch/flat_runs.h"
#include "dispatch/shard_ops/row_access.h"
#include "support/hash.h"

namespace fsdp::optim {
namespace {

using torch::optim::AdamWParamState;
using torch::optim::OptimizerParamGroup;
using States = std::remove_reference_t<decltype(std::declval<AdamW>().state())>;

// A parameter that the fused kernel can take.
struct Stepped {
  const at::Tensor* parameter;
  const detail::Managed* shard;  // Null for a plain one.
  AdamWParamState* state;        // Null before its first step.

  [[nodiscard]] at::Tensor& moment(std::size_t which) const {
    return *std::array{&state->exp_avg(), &state->exp_avg_sq(), &state->max_exp_avg_sq()}.at(which);
  }

  at::Tensor rows = detail::rows_of(*parameter);
  at::Tensor gradient_rows{};
};

std::size_t moments_under(const AdamWOptions& options) {
  return options.amsgrad() ? 3 : 2;
}

// The stock step gets the rest, and either does it or says what is wrong.
bool is_fusable(const Stepped& each, const AdamWOptions& options) {
  const at::Tensor& parameter = *each.parameter;
  const auto is_alike = [&](const at::Tensor& other) {
    return other.defined() && other.layout() == at::kStrided && other.is_contiguous() &&
           other.sizes() == parameter.sizes() && other.dtype() == parameter.dtype() &&
           other.device() == parameter.device() &&
           (!compat::is_keyed(other) ||
            (each.shard && detail::is_cut_like(other, each.shard->parameter())));
  };
  bool fits = parameter.is_floating_point() && parameter.element_size() > 1 &&
              (parameter.is_cpu() || parameter.device().type() == compat::gpus().type) &&
              is_alike(parameter) && is_alike(parameter.grad());
  for (std::size_t which = 0; each.state != nullptr && which < moments_under(options); ++which) {
    fits = fits && is_alike(each.moment(which));
  }
  return fits;
}

bool continues_run(const Stepped& last, const Stepped& next) {
  return last.shard != nullptr && next.shard != nullptr && last.shard->unit == next.shard->unit &&
         last.state->step() == next.state->step() && detail::is_followed_by(last.rows, next.rows) &&
         // The CPU's kernel rounds the end of a run differently, so there the runs must not depend
         // on where the gradients happen to lie.
         (last.rows.is_cpu() || detail::is_followed_by(last.gradient_rows, next.gradient_rows));
}

bool gradients_lie_apart(std::span<const Stepped> run) {
  return std::ranges::adjacent_find(run, [](const Stepped& a, const Stepped& b) {
           return !detail::is_followed_by(a.gradient_rows, b.gradient_rows);
         }) != run.end();
}

at::Tensor joined_gradients(std::span<const Stepped> run, std::int64_t count) {
  const at::Tensor flat = at::empty({count}, run.front().rows.options());
  std::int64_t offset = 0;
  for (const Stepped& each : run) {
    flat.narrow(0, offset, each.rows.numel()).view_as(each.rows).copy_(each.gradient_rows);
    offset += each.rows.numel();
  }
  return flat;
}

// Makes the run's moments lie end to end too, at their first step and after a load. So the runs,
// and with them the kernel's rounding, are the same after a resume.
void lay_out_moment(std::span<const Stepped> run, std::size_t which, std::int64_t count) {
  const auto is_apart = [&](const Stepped& a, const Stepped& b) {
    return !b.moment(which).defined() || !detail::is_followed_by(detail::rows_of(a.moment(which)),
                                                                 detail::rows_of(b.moment(which)));
  };
  if (run.front().moment(which).defined() &&
      std::ranges::adjacent_find(run, is_apart) == run.end()) {
    return;
  }
  const at::Tensor flat = at::empty({count}, run.front().parameter->options());
  auto* next = static_cast<char*>(flat.data_ptr());
  for (const Stepped& each : run) {
    const at::Tensor part = at::from_blob(
        next, each.rows.sizes(), [flat](void* /*data*/) {}, flat.options(), flat.device());
    next += part.nbytes();
    at::Tensor& moment = each.moment(which);
    moment.defined() ? part.copy_(detail::rows_of(moment)) : part.zero_();
    // The program may hold the tensor, and the stock step would go on updating that.
    if (const detail::Managed* const managed = detail::find_sharded(moment)) {
      managed->contents.rows = part;
    } else if (moment.defined()) {
      moment.set_data(part);
    } else {
      moment = each.shard != nullptr ? detail::derived_tensor(*each.shard, part, {}) : part;
    }
  }
}

// The arguments of one call of the kernel, which takes one device and dtype.
class FusedCall {
 public:
  void add(std::span<const Stepped> run, std::int64_t count, const AdamWOptions& options) {
    const Stepped& first = run.front();
    const auto flat = [&](const at::Tensor& tensor) {
      return run.size() == 1 ? tensor : detail::run_from(tensor, count);
    };
    parameters_.push_back(flat(first.rows));
    gradients_.push_back(gradients_lie_apart(run) ? joined_gradients(run, count)
                                                  : flat(first.gradient_rows));
    for (std::size_t which = 0; which < moments_under(options); ++which) {
      moments_.at(which).push_back(flat(detail::rows_of(first.moment(which))));
    }
    at::Tensor& step = step_tensors_[first.state->step()];
    if (!step.defined()) {
      step = at::full({}, first.state->step(), first.parameter->options().dtype(at::kFloat));
    }
    steps_.push_back(step);
  }

  void run(const AdamWOptions& options) const {
    const auto [beta1, beta2] = options.betas();
    at::_fused_adamw_(parameters_, gradients_, moments_[0], moments_[1], moments_[2], steps_,
                      options.lr(), beta1, beta2, options.weight_decay(), options.eps(),
                      options.amsgrad(), /*maximize=*/false);
  }

 private:
  std::vector<at::Tensor> parameters_;
  std::vector<at::Tensor> gradients_;
  std::array<std::vector<at::Tensor>, 3> moments_;
  std::vector<at::Tensor> steps_;
  std::map<std::int64_t, at::Tensor> step_tensors_;
};

void step_fused(std::vector<Stepped>& all, const AdamWOptions& options, States& states) {
  for (Stepped& each : all) {
    if (each.state == nullptr) {
      auto fresh = std::make_unique<AdamWParamState>();
      each.state = fresh.get();
      states[each.parameter->unsafeGetTensorImpl()] = std::move(fresh);
    }
    ++each.state->step();
    each.gradient_rows = detail::rows_of(each.parameter->grad());
    if (each.shard == nullptr) {
      each.parameter->unsafeGetTensorImpl()->bump_version();
    }
  }
  // Most of a unit's shards are empty on any one rank. They lie nowhere, and must not end a run.
  std::ranges::stable_partition(all, [](const Stepped& s) { return s.rows.numel() > 0; });
  std::map<std::pair<std::pair<c10::DeviceType, int>, at::ScalarType>, FusedCall> calls;
  for (auto first = all.begin(), end = first; first != all.end(); first = end) {
    const at::Tensor& parameter = *first->parameter;
    std::int64_t count = first->rows.numel();
    for (++end; count > 0 && end != all.end() && continues_run(*(end - 1), *end); ++end) {
      count += end->rows.numel();
    }
    for (std::size_t which = 0; which < moments_under(options); ++which) {
      lay_out_moment({first, end}, which, count);
    }
    if (gradients_lie_apart({first, end})) {  // So that only one such copy exists at a time.
      FusedCall call;
      call.add({first, end}, count, options);
      call.run(options);
    } else if (count > 0) {
      calls[{{parameter.device().type(), parameter.get_device()}, parameter.scalar_type()}].add(
          {first, end}, count, options);
    }
  }
  for (const auto& [kind, call] : calls) {
    call.run(options);
  }
}

std::uint64_t digest_of(const AdamWOptions& options) {
  const auto [beta1, beta2] = options.betas();
  return detail::stable_hash(std::bit_cast<std::array<std::uint64_t, 5>>(
      std::array{options.lr(), beta1, beta2, options.weight_decay(), options.eps()}));
}

// Of what goes into a shard's update. State that `torch::load` has left whole is cut first.
detail::History prepare_update(const Stepped& each, const AdamWOptions& options) {
  detail::History history = detail::find_sharded(each.parameter->grad())->contents.history;
  history.digest = detail::hash_together(history.digest, digest_of(options),
                                         each.state != nullptr ? each.state->step() : 0);
  for (std::size_t which = 0; each.state != nullptr && which < moments_under(options); ++which) {
    at::Tensor& moment = each.moment(which);
    if (detail::find_sharded(moment) == nullptr) {
      moment = detail::sharded_copy(moment, *each.shard);
    }
    history.digest =
        detail::hash_together(history.digest, detail::history_of(*detail::find_sharded(moment)));
  }
  return history;
}

// Returns the parameters that it has left for the stock step.
std::vector<at::Tensor> step_group(const OptimizerParamGroup& group, States& states) {
  const auto& options = dynamic_cast<const AdamWOptions&>(group.options());
  std::vector<Stepped> fused;
  std::vector<detail::ShardUpdate> updates;
  std::vector<at::Tensor> rest;
  ska::flat_hash_set<const void*> seen;  // One that is listed twice takes two steps, in turn.
  seen.reserve(group.params().size());
  for (const at::Tensor& parameter : group.params()) {
    if (!parameter.grad().defined()) {
      continue;
    }
    const auto state = states.find(parameter.unsafeGetTensorImpl());
    const Stepped each{
        .parameter = &parameter,
        .shard = detail::find_updatable(parameter),
        .state = state == states.end() ? nullptr : &dynamic_cast<AdamWParamState&>(*state->second)};
    if (!is_fusable(each, options) || !seen.insert(parameter.unsafeGetTensorImpl()).second) {
      rest.push_back(parameter);
      continue;
    }
    fused.push_back(each);
    if (each.shard != nullptr) {
      updates.push_back({parameter, prepare_update(each, options)});
    }
  }
  detail::update_shards("optim::AdamW", updates, [&] { step_fused(fused, options, states); });
  for (const Stepped& each : fused) {
    for (std::size_t which = 0; each.shard != nullptr && which < moments_under(options); ++which) {
      detail::set_history(each.moment(which),
                          detail::hash_together(each.shard->contents.history.digest, which));
    }
  }
  return rest;
}

}  // namespace

at::Tensor AdamW::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const c10::AutoGradMode with_gradients(true);
    loss = closure();
  }
  std::vector<OptimizerParamGroup> rest;
  for (const OptimizerParamGroup& group : param_groups_) {
    if (std::vector<at::Tensor> left = step_group(group, state_); !left.empty()) {
      rest.emplace_back(std::move(left), group.options().clone());
    }
  }
  std::swap(param_groups_, rest);
  const auto restore = c10::make_scope_exit([&] { std::swap(param_groups_, rest); });
  torch::optim::AdamW::step();
  return loss;
}

}  // namespace fsdp::optim

#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <fsdp/clip.h>

#include <bit>
#include <cmath>
#include <map>
#include <set>

#include "dispatch/flat_runs.h"
#include "engine/meeting.h"
#include "module/sharded_parameters.h"
#include "param/rows.h"
#include "support/fail.h"

namespace fsdp {
namespace {

// Keeps the scale finite for a zero norm. It is the stock function's, so the weights come out
// alike.
constexpr double kEpsilon = 1e-6;

// An offloaded unit's gradients are on the CPU.
using ByDtype = std::map<std::pair<at::ScalarType, c10::DeviceType>, detail::Tensors>;

// A longer sum would lose digits in single precision.
constexpr std::int64_t kLongestNormRun = 262'144;

detail::Tensors as_runs(const detail::Tensors& gradients) {
  detail::Tensors runs;
  for (auto first = gradients.begin(), end = first; first != gradients.end(); first = end) {
    const auto buffer_of = [](const at::Tensor& gradient) {
      const detail::Managed* const managed = detail::find_sharded(gradient);
      return managed == nullptr ? nullptr : managed->keep_alive.get();
    };
    const at::Tensor start = detail::rows_of(*first);
    std::int64_t count = start.numel();
    const auto continues = [&](const at::Tensor& last, const at::Tensor& next) {
      return buffer_of(last) != nullptr && buffer_of(last) == buffer_of(next) &&
             count + detail::rows_of(next).numel() <= kLongestNormRun &&
             detail::is_followed_by(detail::rows_of(last), detail::rows_of(next));
    };
    for (++end; end != gradients.end() && continues(*(end - 1), *end); ++end) {
      count += detail::rows_of(*end).numel();
    }
    runs.push_back(end - first == 1 ? start : detail::run_from(start, count));
  }
  return runs;
}

// The norms of this rank's gradients, in one vector of doubles that is never empty.
at::Tensor local_norms(const ByDtype& gradients, double norm_type, c10::Device device) {
  detail::Tensors norms{at::zeros({1}, at::TensorOptions(device).dtype(at::kDouble))};
  for (const auto& [kind, tensors] : gradients) {
    const auto wide =
        c10::isReducedFloatingType(kind.first) ? std::optional(at::kFloat) : std::nullopt;
    norms.push_back(
        at::stack(at::_foreach_norm(as_runs(tensors), norm_type, wide)).to(device, at::kDouble));
  }
  return at::cat(norms);
}

at::Tensor total_norm(detail::Meeting& meeting, const at::Tensor& norms, double norm_type) {
  if (std::isinf(norm_type)) {
    // A backend's maximum may drop a NaN, so that travels as a flag.
    const at::Tensor both = at::stack({norms.max(), norms.isnan().any().to(at::kDouble)});
    meeting.all_reduce(both, c10d::ReduceOp::MAX);
    return both[0].masked_fill(both[1].gt(0), std::nan(""));
  }
  const at::Tensor sum = norms.pow(norm_type).sum(0, /*keepdim=*/true);
  meeting.all_reduce(sum, c10d::ReduceOp::SUM);
  return sum[0].pow(1 / norm_type);
}

// The program may have assigned a whole tensor to a `.grad`. The trap checks it and takes the rows.
void cut_whole_gradients(const detail::ShardedParameters& parameters) {
  const c10::NoGradGuard no_grad;
  for (const auto& [shard, managed] : parameters.entries) {
    detail::refuse_if_consumed(shard.grad(), "clip_grad_norm");
    if (managed != nullptr && shard.grad().defined() && !detail::lie_alike(shard.grad(), shard)) {
      shard.mutable_grad() = at::empty_like(shard).copy_(shard.grad());
    }
  }
}

}  // namespace

at::Tensor clip_grad_norm(ModuleRef module, double max_norm, double norm_type) {
  if (!(max_norm >= 0) || !(norm_type > 0)) {
    detail::fail(
        "clip_grad_norm: max_norm is {} and norm_type {}; expected max_norm >= 0 and "
        "norm_type > 0",
        max_norm, norm_type);
  }
  const auto parameters = detail::sharded_parameters(*module, "clip_grad_norm");
  detail::Engine& engine = *parameters.engine;
  cut_whole_gradients(parameters);
  detail::Meeting meeting(
      engine, fmt::format("calling clip_grad_norm\nmax_norm {} and norm_type {}{}", max_norm,
                          norm_type, parameters.description));
  std::set<detail::UnitId> checked;
  ByDtype scaled;
  ByDtype counted;
  at::ScalarType result_dtype = at::kFloat;
  for (const auto& [tensor, managed] : parameters.entries) {
    const at::Tensor& gradient = tensor.grad();
    result_dtype = tensor.scalar_type() == at::kDouble ? at::kDouble : result_dtype;
    if (managed != nullptr && checked.insert(managed->unit->id()).second) {
      meeting.require_reduced(*managed->unit, "clip_grad_norm");
    }
    detail::extend_history(gradient, std::bit_cast<std::uint64_t>(max_norm));
    if (gradient.defined() && detail::rows_of(gradient).numel() > 0) {
      detail::wait_for_values(gradient);
      scaled[{gradient.scalar_type(), gradient.device().type()}].push_back(gradient);
      // Each element counts once: in the mesh's first copy, or if it is whole, on rank 0.
      if ((managed != nullptr ? managed->unit->groups().copies->rank() : engine.rank()) == 0) {
        counted[{gradient.scalar_type(), gradient.device().type()}].push_back(gradient);
      }
    }
  }
  const at::Tensor norm =
      total_norm(meeting, local_norms(counted, norm_type, engine.device()), norm_type);
  const at::Tensor scale = norm.add(kEpsilon).reciprocal().mul(max_norm).clamp_max(1.0);
  // On a GPU, the host would have to wait to know.
  if (scale.is_cpu() && *scale.const_data_ptr<double>() == 1) {
    scaled.clear();
  }
  for (const auto& [kind, tensors] : scaled) {
    at::_foreach_mul_(
        as_runs(tensors),
        scale.to(tensors.front().device(), kind.first == at::kFloat ? at::kFloat : at::kDouble));
  }
  return norm.to(result_dtype);
}

}  // namespace fsdp

#include <ATen/Dispatch.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/zeros.h>

#include <cmath>
#include <limits>

#include "dispatch/shard_ops/whole.h"
#include "optim/own_rows.h"
#include "support/fail.h"

namespace fsdp::detail {
namespace {

// Sums of squares over this rank's rows, which one all-reduce for each mesh and dtype completes.
class PartialSums {
 public:
  at::Tensor add(const OwnRows& own, at::Tensor sum) {
    if (own.shard != nullptr && own.shard->is_split()) {
      Transport* const ranks = own.shard->unit->groups().holders;
      const auto batch = std::ranges::find_if(batches_, [&](const auto& each) {
        return each.first == ranks && each.second.front().dtype() == sum.dtype();
      });
      (batch == batches_.end() ? batches_.emplace_back(ranks, Tensors()) : *batch)
          .second.push_back(sum);
    }
    return sum;
  }

  void complete(Meeting* meeting) {
    for (const auto& [ranks, sums] : std::exchange(batches_, {})) {
      Tensors flat;
      for (const at::Tensor& sum : sums) {
        flat.push_back(sum.flatten().to(meeting->memory().device()));
      }
      const at::Tensor all = at::cat(flat);
      meeting->all_reduce(*ranks, all, c10d::ReduceOp::SUM);
      std::int64_t offset = 0;
      for (const at::Tensor& sum : sums) {
        sum.copy_(all.narrow(0, offset, sum.numel()).view(sum.sizes()));
        offset += sum.numel();
      }
    }
  }

 private:
  std::vector<std::pair<Transport*, Tensors>> batches_;
};

at::Tensor sum_of_squares(const at::Tensor& tensor, at::OptionalIntArrayRef dim = std::nullopt) {
  return at::linalg_vector_norm(tensor, 2, dim, /*keepdim=*/dim.has_value(),
                                c10::promoteTypes(tensor.scalar_type(), at::kFloat))
      .square_();
}

double epsilon_of(at::ScalarType dtype) {
  return AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, dtype, "Adafactor", [] {
    return static_cast<double>(std::numeric_limits<scalar_t>::epsilon());
  });
}

// One parameter's step. Between its three parts, the ranks complete their sums.
class FactoredStep {
 public:
  FactoredStep(const OwnRows& own, const optim::AdafactorOptions& options, PartialSums& sums)
      : own_(&own), options_(&options), weights_(sums.add(own, sum_of_squares(own.rows))) {
    for (std::size_t which = 0; which < 2 && is_factored(); ++which) {
      const std::int64_t dim = reduced_dim(which);
      std::vector<std::int64_t> sizes = own.parameter.sizes().vec();
      sizes[dim] = 1;
      const at::Tensor squares = sum_of_squares(own.gradient, dim);
      squares_.at(which) = sums.add(own, at::zeros(sizes, squares.options()));
      own_part(squares_.at(which)).copy_(squares);
    }
  }

  void update_moments(PartialSums& sums) {
    const double weight = std::pow(own_->state->step, options_->beta2_decay());
    for (std::size_t which = 0; which < 2 && is_factored(); ++which) {
      const at::Tensor& factor = own_->whole_state(which, squares_.at(which).sizes());
      const at::Tensor mean = squares_.at(which).div_(own_->parameter.size(reduced_dim(which)));
      factor.lerp_(mean.to(factor.scalar_type()), weight);
    }
    if (!is_factored()) {
      own_->state_rows(2).lerp_(own_->gradient.square(), weight);
    }
    updates_ = sums.add(*own_, sum_of_squares(direction()));
  }

  // The direction is computed anew, since those of all parameters together would not fit.
  void update_weights() const {
    const double root = std::sqrt(own_->parameter.numel());
    const double rate = std::min(options_->lr(), 1 / std::sqrt(own_->state->step));
    const at::Tensor size = weights_.sqrt().div_(root).clamp_min_(options_->eps2());
    const at::Tensor excess = updates_.sqrt().div_(root * options_->d()).clamp_min_(1);
    own_->rows.mul_(1 - (options_->lr() * options_->weight_decay()))
        .addcmul_(direction(), size.div_(excess), options_->maximize() ? rate : -rate);
  }

 private:
  [[nodiscard]] bool is_factored() const { return own_->parameter.dim() > 1; }
  [[nodiscard]] std::int64_t reduced_dim(std::size_t which) const {
    return own_->parameter.dim() - 1 - static_cast<std::int64_t>(which);
  }

  // All of it along the dimensions that it is a sum over.
  [[nodiscard]] at::Tensor own_part(at::Tensor factor) const {
    for (std::int64_t dim = 0; dim < std::ssize(own_->box.sizes); ++dim) {
      if (factor.size(dim) == own_->parameter.size(dim)) {
        factor = factor.narrow(dim, own_->box.origin[dim], own_->box.sizes[dim]);
      }
    }
    return factor;
  }

  [[nodiscard]] at::Tensor direction() const {
    const double least =
        options_->eps1() < 0 ? epsilon_of(own_->rows.scalar_type()) : options_->eps1();
    const auto& [row, column, unused] = own_->state->tensors;
    const at::Tensor variance =
        is_factored() ? own_part(row)
                            .mul(own_part(column))
                            .div_(own_part(row.mean(-2, /*keepdim=*/true)).clamp_min(least))
                      : own_->state_rows(2).clone();
    return variance.clamp_min_(least * least).rsqrt_().mul_(own_->gradient);
  }

  const OwnRows* own_;
  const optim::AdafactorOptions* options_;
  at::Tensor weights_;
  std::array<at::Tensor, 2> squares_;
  at::Tensor updates_;
};

}  // namespace

void take_step(std::span<const StepEntry> entries, optim::AdafactorOptions options) {
  if (!(std::min({options.lr(), -options.beta2_decay(), options.eps2(), options.d() - 1,
                  options.weight_decay()}) >= 0)) {
    fail(
        "Adafactor needs a d of 1 or more, no positive beta2_decay, and no negative lr, eps2 or "
        "weight_decay");
  }
  // A load cuts a factor that happens to have its parameter's shape.
  for (const StepEntry& entry : entries) {
    for (at::Tensor& factor : std::span(entry.state->tensors).first(2)) {
      factor = find_sharded(factor) != nullptr ? whole_copy(factor, "a step") : factor;
    }
  }
  step_own_rows(entries, {"Adafactor", options.fields(), /*communicates=*/true},
                [&](std::span<const OwnRows> all, Meeting* meeting) {
                  PartialSums sums;
                  std::vector<FactoredStep> steps;
                  for (const OwnRows& own : all) {
                    steps.emplace_back(own, options, sums);
                  }
                  sums.complete(meeting);
                  for (FactoredStep& step : steps) {
                    step.update_moments(sums);
                  }
                  sums.complete(meeting);
                  std::ranges::for_each(steps, &FactoredStep::update_weights);
                });
}

}  // namespace fsdp::detail

#include "dispatch/shard_ops/gradient_norm.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/stack.h>

#include <cmath>

#include "param/rows.h"
#include "support/hash.h"

namespace fsdp::detail {
namespace {

// A loop that changes each gradient before it takes the norm has no use for them.
constexpr int kMostBatchesInPass = 4;

// The program may write to rows that it has been given at any time.
bool is_settled(const Managed& gradient) {
  return gradient.role == Role::Gradient && gradient.contents.local_uses == 0 &&
         !gradient.contents.is_consumed && !gradient.parameter().unreduced_gradient;
}

std::vector<const Managed*> gradients_like(const Managed& first) {
  std::vector<const Managed*> gradients;
  for (const auto& [id, unit] : first.engine->units().all()) {
    for (std::size_t index = 0; index < unit->size() && !unit->is_exact(); ++index) {
      const at::Tensor shard = (*unit)[index].shard.lock();
      const Managed* const each = shard.defined() ? find_sharded(shard.grad()) : nullptr;
      if (each != nullptr && each->place() == ParameterId(id, index) && is_settled(*each) &&
          each->contents.rows.dtype() == first.contents.rows.dtype() &&
          each->rows_device() == first.rows_device()) {
        gradients.push_back(each);
      }
    }
  }
  return gradients;
}

// A rank adds nothing for a gradient of which it has no rows, or only a second copy.
Tensors norms_of(const std::vector<const Managed*>& gradients, double order, Meeting& meeting) {
  const at::Tensor& like = gradients.front()->contents.rows;
  const at::Tensor zero = like.new_zeros({1});
  Tensors rows;
  for (const Managed* const each : gradients) {
    const bool counts = each->unit->groups().copies->rank() == 0 && each->contents.rows.numel() > 0;
    rows.push_back(counts ? each->contents.rows : zero);
  }
  const auto wide =
      c10::isReducedFloatingType(like.scalar_type()) ? std::optional(at::kFloat) : std::nullopt;
  const at::Tensor sums = at::stack(at::_foreach_norm(rows, order, wide))
                              .to(meeting.memory().device(), at::kDouble)
                              .pow(order);
  meeting.all_reduce(sums, c10d::ReduceOp::SUM);
  return sums.pow(1 / order).to(like.options()).unbind();
}

}  // namespace

GradientNorm::GradientNorm(const TrappedCall& call) : call_(&call) {
  const Operand& operand = call.operands().front();
  const bool is_old_form = call.name() == "aten::norm";
  if (!operand.has_role(Role::Gradient) ||
      (!is_old_form && call.name() != "aten::linalg_vector_norm")) {
    return;
  }
  Engine& engine = *operand.managed->engine;
  const c10::IValue order = call.argument(is_old_form ? "p" : "ord");
  order_ = order.isInt() || order.isDouble() ? order.toScalar().toDouble() : 0;
  if (order_ < 1 || !std::isfinite(order_) || !call.argument("dtype").isNone() ||
      !operand.tensor.is_floating_point() ||
      operand.tensor.dtype() != operand.managed->contents.rows.dtype() ||
      at::autocast::is_autocast_enabled(operand.tensor.device().type()) ||
      engine.backward().is_under_way()) {
    return;
  }
  gradient_ = operand.managed;
  const NormsAhead& ahead = engine.norms_ahead;
  takes_all_ = ahead.meeting == engine.agreement().meetings() && ahead.order == order_ &&
               (ahead.pass != engine.context().progress().passes() ||
                ahead.batches_in_pass < kMostBatchesInPass);
}

bool GradientNorm::finish_if_known() const {
  if (gradient_ == nullptr || !is_settled(*gradient_)) {
    return false;
  }
  const NormsAhead& ahead = gradient_->engine->norms_ahead;
  const auto norm = ahead.norms.find(gradient_->place());
  if (ahead.meeting != gradient_->engine->agreement().meetings() || ahead.order != order_ ||
      norm == ahead.norms.end() || norm->second.gradient != gradient_ ||
      norm->second.history != gradient_->contents.history.digest) {
    return false;
  }
  call_->finish_with(norm->second.value.clone());
  return true;
}

const char* GradientNorm::plan() const {
  return takes_all_ ? "\nand the norms of the other gradients" : "";
}

// The first two of a loop are never kept. So the next loop begins with a meeting on every rank,
// whatever one of them has done alone in between.
bool GradientNorm::take_ahead(Meeting& meeting) {
  if (gradient_ == nullptr) {
    return false;
  }
  Engine& engine = *gradient_->engine;
  NormsAhead& ahead = engine.norms_ahead;
  const ParameterId asked_before = std::exchange(ahead.asked, gradient_->place());
  ahead.meeting = engine.agreement().meetings();
  ahead.order = order_;
  ahead.norms.clear();
  if (!takes_all_) {
    return false;
  }
  const std::int64_t pass = engine.context().progress().passes();
  ahead.batches_in_pass = std::exchange(ahead.pass, pass) == pass ? ahead.batches_in_pass + 1 : 1;
  const std::vector<const Managed*> gradients = gradients_like(*gradient_);
  const auto own = std::ranges::find(gradients, gradient_);
  std::uint64_t digest = 0;
  for (const Managed* const each : gradients) {
    digest = hash_together(digest, each->unit->id(), each->index, each->contents.history.digest);
  }
  const Message offer{static_cast<std::int64_t>(digest), own == gradients.end() ? 0 : 1};
  ControlChannel channel = meeting.channel(kControlTag);
  if (engine.context().communicate([&] { return channel.distinct(offer); }).size() > 1 ||
      own == gradients.end()) {
    return false;
  }
  const Tensors norms = norms_of(gradients, order_, meeting);
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    if (const Managed& each = *gradients[i]; &each != gradient_ && each.place() != asked_before) {
      ahead.norms[each.place()] = {&each, each.contents.history.digest, norms[i]};
    }
  }
  call_->finish_with(norms[own - gradients.begin()].clone());
  return true;
}

}  // namespace fsdp::detail

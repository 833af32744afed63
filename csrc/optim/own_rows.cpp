#include "optim/own_rows.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>
#include <fmt/ranges.h>

#include <unordered_set>

#include "dispatch/flat_runs.h"
#include "dispatch/shard_ops/row_access.h"
#include "dispatch/shard_ops/whole.h"
#include "support/fail.h"
#include "support/hash.h"

namespace fsdp::detail {
namespace {

at::Tensor with_a_row(const at::Tensor& tensor) {
  return tensor.dim() == 0 ? tensor.unsqueeze(0) : tensor;
}

void require_shape(const at::Tensor& state, at::IntArrayRef sizes, const at::Tensor& parameter) {
  if (state.sizes() != sizes) {
    fail("the optimizer's state for a parameter of shape {} has the shape {}; expected {}",
         c10::str(parameter.sizes()), c10::str(state.sizes()), c10::str(sizes));
  }
}

// Where a gradient or the state is not as a step would leave it, the trap mends that or says why.
OwnRows open_rows(const StepEntry& entry, const char* optimizer) {
  const at::Tensor& parameter = entry.parameter;
  if (!parameter.is_floating_point()) {
    fail("{} takes only real floating-point parameters, and got a {} one", optimizer,
         c10::toString(parameter.scalar_type()));
  }
  const Managed* const shard = find_sharded(parameter);
  if (shard == nullptr) {
    if (compat::is_keyed(parameter)) {
      parameter.mul_(1);  // It is in no unit, and the trap compares what it is updated with.
    }
    wait_for_values(parameter.grad());
    const compat::PlainScope plain;
    return {entry,
            nullptr,
            with_a_row(parameter),
            with_a_row(parameter.grad().to_dense()),
            {{0}, {with_a_row(parameter).size(0)}}};
  }
  if (find_updatable(parameter) == nullptr) {
    shard->unit->require_values(shard->index);
    parameter.mutable_grad() = at::empty_like(parameter).copy_(parameter.grad());
  }
  if (find_updatable(parameter) == nullptr) {
    fail("{} needs entries of parameters(), and got a view of {}", optimizer, shard->describe());
  }
  for (at::Tensor& state : entry.state->tensors) {
    if (const Managed* const own = find_sharded(state);
        own != nullptr &&
        (own->parameter().cut != shard->parameter().cut ||
         (state.sizes() != parameter.sizes() && !is_cut_like(state, own->parameter())))) {
      state = whole_copy(state, "a step");
    }
  }
  return {entry, shard, rows_of(parameter), rows_of(parameter.grad()), shard->parameter().own};
}

std::string describe_options(const Fields& options) {
  std::string text;
  for (const auto& [name, field] : options) {
    std::visit(
        [&]<typename Type>(Type* value) {
          if constexpr (!std::is_same_v<Type, at::Tensor>) {
            text += fmt::format("\n{} = {}", name, *value);
          }
        },
        field);
  }
  return text;
}

History history_of_step(const OwnRows& own, std::uint64_t options) {
  History history = find_sharded(own.parameter.grad())->contents.history;
  history.digest = hash_together(history.digest, options, own.state->step);
  for (const at::Tensor& state : own.state->tensors) {
    if (const Managed* const managed = find_sharded(state)) {
      history.digest = hash_together(history.digest, history_of(*managed));
    }
  }
  return history;
}

void step_in_one_world(const std::vector<OwnRows>& all, const RowStep& step,
                       c10::function_ref<void(std::span<const OwnRows>, Meeting*)> work) {
  std::string purpose =
      fmt::format("stepping {}{}", step.optimizer, describe_options(step.options));
  const std::uint64_t options = stable_hash(purpose);
  // A fixed route repeats its purposes while the learning rate changes. The history still has it.
  if (const Managed* const shard = all.front().shard;
      shard != nullptr && shard->engine->agreement().coordinator().replay()) {
    purpose = fmt::format("stepping {}", step.optimizer);
  }
  std::vector<ShardUpdate> updates;
  for (const OwnRows& own : all) {
    if (own.shard != nullptr) {
      updates.push_back({own.parameter, history_of_step(own, options)});
      purpose += step.communicates ? "\n" + own.shard->describe() : "";
    }
  }
  update_shards(step.optimizer, updates, [&] {
    std::optional<Meeting> meeting;
    if (step.communicates && !updates.empty()) {
      meeting.emplace(*all.front().shard->engine, purpose);
    }
    for (const OwnRows& own : all) {
      ++own.state->step;
    }
    work(all, meeting ? &*meeting : nullptr);
  });
  for (const OwnRows& own : all) {
    if (own.shard == nullptr) {
      own.parameter.unsafeGetTensorImpl()->bump_version();
    }
    for (std::size_t which = 0; own.shard != nullptr && which < own.state->tensors.size();
         ++which) {
      set_history(own.state->tensors.at(which),
                  hash_together(own.shard->contents.history.digest, which));
    }
  }
}

}  // namespace

at::Tensor OwnRows::state_rows(std::size_t which) const {
  return state_rows(which, parameter.sizes(), parameter.scalar_type());
}

at::Tensor OwnRows::state_rows(std::size_t which, at::IntArrayRef sizes,
                               at::ScalarType dtype) const {
  at::Tensor& tensor = state->tensors.at(which);
  const std::vector<std::int64_t> own_sizes = box.shape_in(sizes);
  const Managed* const managed = find_sharded(tensor);
  at::Tensor own;
  if (tensor.defined()) {
    require_shape(tensor, sizes, parameter);
    own = managed != nullptr ? managed->contents.rows.view(own_sizes) : box.in(tensor);
  }
  if (tensor.defined() && (managed != nullptr) == (shard != nullptr) && own.dtype() == dtype &&
      own.device() == rows.device()) {
    return own;
  }
  const at::Tensor fresh = at::zeros(own_sizes, rows.options().dtype(dtype));
  if (own.defined()) {
    fresh.copy_(own);
  }
  tensor = shard != nullptr ? derived_tensor(*shard, fresh, {}, at::empty(sizes, at::kMeta))
                            : fresh.view(sizes);
  return fresh;
}

const at::Tensor& OwnRows::whole_state(std::size_t which, at::IntArrayRef sizes) const {
  at::Tensor& tensor = state->tensors.at(which);
  tensor = tensor.defined() ? tensor.to(rows.options()) : at::zeros(sizes, rows.options());
  require_shape(tensor, sizes, parameter);
  return tensor;
}

void step_own_rows(std::span<const StepEntry> entries, const RowStep& step,
                   c10::function_ref<void(std::span<const OwnRows>, Meeting*)> work) {
  const c10::NoGradGuard no_grad;
  std::vector<std::vector<OwnRows>> by_world;
  const auto engine_of = [](const OwnRows& own) {
    return own.shard != nullptr ? own.shard->engine.get() : nullptr;
  };
  std::unordered_set<const void*> seen;
  for (const StepEntry& entry : entries) {
    if (!seen.insert(entry.parameter.unsafeGetTensorImpl()).second) {
      continue;  // `parameters()` lists a tied weight under each of its names.
    }
    OwnRows own = open_rows(entry, step.optimizer);
    const auto world = std::ranges::find_if(
        by_world, [&](const auto& each) { return engine_of(each.front()) == engine_of(own); });
    (world == by_world.end() ? by_world.emplace_back() : *world).push_back(std::move(own));
  }
  for (const std::vector<OwnRows>& all : by_world) {
    step_in_one_world(all, step, work);
  }
}

}  // namespace fsdp::detail

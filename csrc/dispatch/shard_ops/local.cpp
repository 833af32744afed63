#include "dispatch/shard_ops/local.h"

#include <ATen/ops/zeros_like.h>
#include <fsdp/local_scope.h>
#include <fsdp/parameters.h>

#include "compat/thread_flag.h"
#include "dispatch/handle_ops/paging.h"
#include "dispatch/shard_ops/element_wise.h"
#include "engine/engine.h"
#include "engine/joining.h"
#include "support/fail.h"

namespace fsdp::detail {
namespace {

// A view has whole rows if one of its dimensions runs over them, and the others stay within one.
at::Tensor rows_of_view(const at::Tensor& tensor, const Managed& managed) {
  const Parameter& parameter = managed.parameter();
  const std::int64_t rows = std::max<std::int64_t>(parameter.all.sizes[0], 1);
  const std::int64_t row =
      static_cast<std::int64_t>(tensor.storage().nbytes()) / tensor.element_size() / rows;
  compat::Geometry view(tensor);
  std::int64_t last = tensor.storage_offset();
  bool has_rows = false;
  for (std::size_t dim = 0; dim < view.sizes.size(); ++dim) {
    if (!has_rows && view.sizes[dim] == rows && (view.strides[dim] == row || rows == 1)) {
      view.sizes[dim] = parameter.own.sizes[0];
      has_rows = true;
    } else {
      last += (view.sizes[dim] - 1) * view.strides[dim];
    }
  }
  if (has_rows && last < row && parameter.all.depth() == 1) {
    return view.over(managed.contents.rows);
  }
  if (!covers_storage(tensor, managed)) {
    fail_on(managed.engine->rank(),
            "this view of {} picks some of its rows, so it has no local tensor. Take the view of "
            "fsdp::local_tensor's result.",
            managed.describe());
  }
  const at::Tensor own = is_cut_like(tensor, parameter)
                             ? rows_of(tensor).view(parameter.own.shape_in(tensor.sizes()))
                             : rows_of(tensor);
  return compat::Geometry(own).over(own);
}

// What a loss computes from this rank's rows goes straight to its rows of the `.grad`.
void send_gradient_to(const at::Tensor& shard, const at::Tensor& rows) {
  rows.requires_grad_().register_hook([shard](const at::Tensor& gradient) {
    const c10::NoGradGuard no_grad;
    at::Tensor& grad = shard.mutable_grad();
    grad = grad.defined()
               ? grad
               : derived_tensor(*find_sharded(shard), at::zeros_like(gradient).contiguous(), {});
    local_tensor(grad).add_(gradient);
  });
}

at::Tensor local_view(const at::Tensor& tensor, const Managed& managed, bool learns) {
  const bool records = learns && tensor.requires_grad() && c10::GradMode::is_enabled();
  const compat::PlainScope plain;
  at::Tensor rows = rows_of_view(tensor, managed);
  if (records && tensor.is_same(managed.parameter().shard.lock())) {
    send_gradient_to(tensor, rows);
  } else if (records) {
    fail_on(managed.engine->rank(),
            "the rows of {} would get a gradient, but only those of an entry of parameters() can. "
            "Detach it first.",
            managed.describe());
  }
  return rows;
}

// From here on the program may write to the rows at any time.
void hand_out(const at::Tensor& rows, const Managed& managed) {
  ++managed.contents.local_uses;
  managed.contents.formula.reset();
  if (managed.role == Role::Shard) {
    managed.engine->pager().hand_out(rows);
  }
}

}  // namespace

void run_locally(TrappedCall& call) {
  const Operands before = call.operands();
  const OpTraits& traits = call.traits();
  const bool aliases = traits.may_alias() || traits.detaches || traits.kind == OpKind::Export;
  const bool is_recorded = call.is_recorded() && !traits.detaches;
  {
    RowAccess access;
    for (std::size_t i = 0; i < before.size(); ++i) {
      if (const Operand& operand = before[i]; operand.is_sharded()) {
        const Touch touch = touch_of(call, operand);
        if (operand.written) {
          note_write_in_join(*operand.managed, touch == Touch::Zero, 0);
        }
        if (traits.kind != OpKind::Like) {
          access.open(operand.tensor, *operand.managed, touch, call.name());
        }
        call.replace(i, local_view(operand.tensor, *operand.managed, is_recorded));
        if (aliases) {
          hand_out(call.operands()[i].tensor, *operand.managed);
        }
      }
    }
    run_paged(call);
  }
  for (std::size_t i = 0; i < before.size(); ++i) {
    if (const Operand& operand = before[i]; operand.written && operand.is_sharded() && !aliases) {
      ++operand.managed->contents.local_uses;
      finish_write(operand.tensor, *operand.managed, std::nullopt);
      if (!call.results().empty() && call.results()[0].isTensor() &&
          call.results()[0].toTensor().is_same(call.operands()[i].tensor)) {
        call.results()[0] = operand.tensor;
      }
    }
  }
}

}  // namespace fsdp::detail

namespace fsdp {

at::Tensor local_tensor(const at::Tensor& tensor) {
  const detail::Managed* const managed = detail::find_by_storage(tensor);
  if (managed == nullptr) {
    return tensor;
  }
  if (!managed->is_sharded()) {
    const at::Tensor shard = managed->parameter().shard.lock();
    if (!shard.defined() || !tensor.is_same(managed->parameter().handle.lock())) {
      detail::fail(
          "local_tensor needs an entry of parameters(), and got a view of the member "
          "tensor of {}",
          managed->describe());
    }
    return local_tensor(shard);
  }
  detail::RowAccess access;
  access.open(tensor, *managed, detail::Touch::Read, "local_tensor");
  at::Tensor rows = detail::local_view(tensor, *managed, /*learns=*/true);
  detail::hand_out(rows, *managed);
  return rows;
}

LocalScope::LocalScope() : was_active_(is_active()) {
  compat::kInLocalScope.set(true);
}

LocalScope::~LocalScope() {
  compat::kInLocalScope.set(was_active_);
}

bool LocalScope::is_active() {
  return compat::kInLocalScope.get();
}

}  // namespace fsdp

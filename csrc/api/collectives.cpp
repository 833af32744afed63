#include <ATen/ops/ones.h>
#include <fsdp/collectives.h>
#include <fsdp/local_scope.h>

#include <algorithm>
#include <array>

#include "compat/autograd.h"
#include "compat/observer.h"
#include "dispatch/shard_ops/whole.h"
#include "dispatch/trap.h"
#include "engine/meeting.h"
#include "support/fail.h"

namespace fsdp::collectives {
namespace {

using detail::Pending;
using detail::Transport;

struct Operation {
  const char* name;
  c10d::ReduceOp::RedOpType op;
};

Operation operation_of(ReduceOp op, const at::Tensor& tensor) {
  constexpr std::array<Operation, 4> kOperations{{{"Sum", c10d::ReduceOp::SUM},
                                                  {"Mean", c10d::ReduceOp::SUM},
                                                  {"Min", c10d::ReduceOp::MIN},
                                                  {"Max", c10d::ReduceOp::MAX}}};
  const Operation& operation = kOperations.at(static_cast<std::size_t>(op));
  if (tensor.defined() &&
      (op == ReduceOp::Mean ? !tensor.is_floating_point() && !tensor.is_complex()
                            : op != ReduceOp::Sum && tensor.is_complex())) {
    detail::fail("ReduceOp::{} is not defined for a tensor of {}", operation.name,
                 c10::toString(tensor.scalar_type()));
  }
  return operation;
}

// One collective, from the meeting to the tensor that waits for it.
class Call {
 public:
  // With an operation, a rank at the end of `fsdp::join` can answer it unasked. In a `LocalScope`
  // it is about rows, though, and needs that rank's own.
  Call(const char* name, const std::string& detail, const at::Tensor& input, const World& world,
       std::optional<c10d::ReduceOp::RedOpType> op = std::nullopt)
      : name_(name), engine_(world.engine()), input_(input), values_(checked(input)) {
    detail::install_trap();
    meeting_ = std::make_unique<detail::Meeting>(
        *engine_,
        fmt::format("calling {}", name) +
            detail::describe_tensor("an argument", detail, input.scalar_type(), input.sizes()),
        detail::Message{op.value_or(c10d::ReduceOp::UNUSED),
                        static_cast<std::int64_t>(values_.scalar_type()), values_.numel()},
        op && !LocalScope::is_active() ? detail::MeetingKind::AllReduce
                                       : detail::MeetingKind::Other);
  }

  // A buffer that lives until the wait, or for the output, as long as the result. That one
  // is private, so that a forked child can read it.
  at::Tensor buffer(at::IntArrayRef sizes, at::ScalarType dtype, bool output) {
    const auto bytes = c10::multiply_integers(sizes) * static_cast<int>(c10::elementSize(dtype));
    auto memory = output ? meeting_->memory().allocate_private({.bytes = bytes})
                         : meeting_->memory().allocate(bytes);
    at::Tensor view = memory->view(0, dtype, sizes);
    (output ? async_->output : async_->inputs.emplace_back()) = std::move(memory);
    return view;
  }

  // The program may change its tensor while the collective runs.
  at::Tensor copy_of_input(bool output) {
    return buffer(values_.sizes(), values_.scalar_type(), output).copy_(values_);
  }

  at::Tensor finish(const at::Tensor& result, bool mean,
                    const std::function<Pending(Transport&)>& issue) {
    const detail::Payloads& payloads = meeting_->payloads();
    const auto callers =
        engine_->size() -
        (payloads.are_alike() ? 0 : std::ranges::count(payloads.all(), detail::Message()));
    meeting_->start_async(async_, [&](Transport& transport) {
      Pending pending = values_.numel() == 0 ? Pending() : issue(transport);
      if (mean) {
        pending.then([result, callers] { result.div_(callers); });
      }
      return pending;
    });
    at::Tensor tensor = engine_->async_queue().tensor_of(async_, result);
    meeting_.reset();
    compat::ObserverScope::show_as_clone(values_, tensor);
    return compat::without_derivative(
        input_, tensor.device() == input_.device() ? tensor : tensor.to(input_.device()),
        fmt::format("libfsdp, rank {}: backward reached fsdp::collectives::{}, which is not "
                    "differentiable. Detach its argument or its result.",
                    engine_->rank(), name_));
  }

 private:
  // The copy goes through the trap, which the meeting turns off: it may need a gather or a wait.
  [[nodiscard]] at::Tensor checked(const at::Tensor& input) const {
    if (!input.defined() || input.layout() != at::kStrided) {
      detail::fail_on(engine_->rank(), "{} needs a dense tensor", name_);
    }
    if (const detail::Managed* const managed = detail::find_by_storage(input);
        managed != nullptr && managed->is_split() && !LocalScope::is_active()) {
      detail::fail_on(engine_->rank(),
                      "{} was given {}, of which each rank has other rows. Backward has averaged "
                      "the gradients already, so remove a manual all-reduce. If the rows are what "
                      "you mean, open an fsdp::LocalScope.",
                      name_, managed->describe());
    }
    if (detail::find_sharded(input) != nullptr && !LocalScope::is_active()) {
      return detail::whole_copy(input, name_);  // Every rank has all its rows.
    }
    return compat::is_keyed(input) ? input.detach().clone() : input.detach();
  }

  const char* name_;
  std::shared_ptr<detail::Engine> engine_;
  at::Tensor input_;
  at::Tensor values_;
  std::shared_ptr<detail::AsyncResult> async_ = std::make_shared<detail::AsyncResult>();
  std::unique_ptr<detail::Meeting> meeting_;
};

}  // namespace

at::Tensor all_reduce(const at::Tensor& tensor, ReduceOp op, const World& world) {
  const Operation operation = operation_of(op, tensor);
  Call call("all_reduce", operation.name, tensor, world, operation.op);
  const at::Tensor sum = call.copy_of_input(/*output=*/true);
  return call.finish(sum, op == ReduceOp::Mean,
                     [&](Transport& t) { return t.all_reduce({sum}, operation.op); });
}

at::Tensor all_gather(const at::Tensor& tensor, const World& world) {
  Call call("all_gather", "piece", tensor, world);
  std::vector<std::int64_t> sizes =
      tensor.dim() == 0 ? std::vector<std::int64_t>{1} : tensor.sizes().vec();
  sizes[0] *= world.size();
  const at::Tensor piece = call.copy_of_input(/*output=*/false);
  const at::Tensor full = call.buffer(sizes, tensor.scalar_type(), /*output=*/true);
  return call.finish(full, false, [&](Transport& t) {
    return t.all_gather({full.view({-1})}, {piece.view({-1})});
  });
}

at::Tensor reduce_scatter(const at::Tensor& tensor, ReduceOp op, const World& world) {
  const Operation operation = operation_of(op, tensor);
  if (tensor.defined() && (tensor.dim() == 0 || tensor.size(0) % world.size() != 0)) {
    detail::fail_on(world.rank(),
                    "reduce_scatter can't split shape {} along dim 0 among {} rank(s)",
                    c10::str(tensor.sizes()), world.size());
  }
  Call call("reduce_scatter", operation.name, tensor, world);
  const bool sums = operation.op == c10d::ReduceOp::SUM;  // The transports scatter only sums.
  const at::Tensor full = call.copy_of_input(/*output=*/!sums);
  const std::int64_t rows = full.size(0) / world.size();
  const at::Tensor own = full.narrow(0, world.rank() * rows, rows);
  const at::Tensor piece =
      sums ? call.buffer(own.sizes(), own.scalar_type(), /*output=*/true) : own;
  return call.finish(piece, op == ReduceOp::Mean, [&](Transport& t) {
    if (!sums) {
      return t.all_reduce({full}, operation.op);
    }
    const std::int64_t scratch = t.scratch_bytes(static_cast<std::int64_t>(piece.nbytes()));
    return t.reduce_scatter({piece.view({-1})}, {full.view({-1})},
                            call.buffer({scratch}, at::kByte, false));
  });
}

at::Tensor broadcast(const at::Tensor& tensor, int root, const World& world) {
  if (root < 0 || root >= world.size()) {
    detail::fail_on(world.rank(), "the root of a broadcast is {}; expected a rank from 0 to {}",
                    root, world.size() - 1);
  }
  Call call("broadcast", fmt::format("from rank {}", root), tensor, world);
  const at::Tensor copy = call.copy_of_input(/*output=*/true);
  return call.finish(copy, false, [&](Transport& t) { return t.broadcast(copy, root); });
}

at::Tensor wait(const at::Tensor& result) {
  detail::wait_for_values(result);
  return result;
}

void barrier(const World& world) {
  detail::Meeting meeting(*world.engine(), "calling barrier");
  meeting.finish_async();
  const at::Tensor token = at::ones({1}, world.device());
  meeting.all_reduce(token, c10d::ReduceOp::SUM);
  token.item<float>();
}

}  // namespace fsdp::collectives

#include <ATen/ops/arange.h>
#include <ATen/ops/bincount.h>
#include <fsdp/differentiable.h>
#include <fsdp/parallel_layers.h>

#include "support/fail.h"

namespace fsdp {
namespace {

std::vector<std::int64_t> numbers_in(const at::Tensor& counts) {
  const auto* const first = counts.const_data_ptr<std::int64_t>();
  return {first, first + counts.numel()};
}

// Undoes `index_select` with a permutation.
at::Tensor in_old_order(const at::Tensor& rows, const at::Tensor& order) {
  return rows.new_empty(rows.sizes()).index_copy_(0, order, rows);
}

}  // namespace

TokenDispatch::TokenDispatch(const at::Tensor& tokens, const at::Tensor& choices,
                             std::int64_t experts, const DeviceMesh& mesh)
    : mesh_(mesh), choices_shape_(choices.sizes().vec()) {
  const int rank = mesh.world().rank();
  if (experts < 1 || experts % mesh.size() != 0) {
    detail::fail_on(rank, "TokenDispatch can't share {} experts among the {} ranks along '{}'",
                    experts, mesh.size(), mesh.axes().empty() ? "" : mesh.axes().back().name);
  }
  if (tokens.dim() == 0 || choices.dim() < 1 || choices.dim() > 2 ||
      choices.size(0) != tokens.size(0) || !c10::isIntegralType(choices.scalar_type(), false)) {
    detail::fail_on(rank,
                    "TokenDispatch got tokens of shape {} and choices of {}{}; expected a row of "
                    "integers for each token",
                    c10::str(tokens.sizes()), c10::toString(choices.scalar_type()),
                    c10::str(choices.sizes()));
  }
  const at::Tensor on_host = choices.flatten().to(at::kCPU, at::kLong);
  if (on_host.lt(0).logical_or(on_host.ge(experts)).any().item<bool>()) {
    detail::fail_on(rank, "TokenDispatch got choices from {} to {}; expected 0 to {}",
                    on_host.min().item<std::int64_t>(), on_host.max().item<std::int64_t>(),
                    experts - 1);
  }
  // By rank, and by that rank's expert.
  const at::Tensor sent = at::bincount(on_host, {}, experts).view({mesh.size(), -1});
  const at::Tensor received =
      differentiable::all_to_all(sent, std::vector<std::int64_t>(mesh.size(), 1), mesh).tensor;
  counts_ = numbers_in(received.sum(0));

  sent_order_ = choices.flatten().to(tokens.device()).argsort(/*stable=*/true, 0);
  const std::int64_t each = choices.dim() == 2 ? choices.size(1) : 1;
  const auto [arrived, rows] = differentiable::all_to_all(
      tokens.index_select(0, sent_order_.div(each, "floor")), numbers_in(sent.sum(1)), mesh);
  received_rows_ = rows;
  received_order_ = at::arange(received.size(1))
                        .repeat({mesh.size()})
                        .repeat_interleave(received.flatten())
                        .argsort(/*stable=*/true, 0)
                        .to(tokens.device(), /*non_blocking=*/true);
  tokens_ = arrived.index_select(0, received_order_);
}

at::Tensor TokenDispatch::combine(const at::Tensor& outputs) const {
  if (outputs.dim() == 0 || outputs.size(0) != tokens_.size(0)) {
    detail::fail_on(mesh_.world().rank(),
                    "combine got outputs of shape {}; expected one for each of {} tokens",
                    c10::str(outputs.sizes()), tokens_.size(0));
  }
  // A rank that got no token may have run no expert, and must still come to the dispatch's
  // backward.
  const at::Tensor linked =
      outputs.size(0) == 0 ? outputs.add(tokens_.sum().to(outputs.scalar_type())) : outputs;
  const at::Tensor back =
      differentiable::all_to_all(in_old_order(linked, received_order_), received_rows_, mesh_)
          .tensor;
  return in_old_order(back, sent_order_).unflatten(0, choices_shape_);
}

}  // namespace fsdp

#include "collectives/bucket.h"

#include <stdexcept>
#include <utility>

namespace fsdp::detail {

Bucket::~Bucket() {
  try {
    for (Call& call : calls_) {
      finish(call);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The next collective fails too, and reports it.
  }
}

std::int64_t Bucket::index() const {
  constexpr std::int64_t kSegmentsPerUnit = 1024;
  return (unit_->id() * kSegmentsPerUnit) + static_cast<std::int64_t>(segment_);
}

at::Tensor Bucket::own_piece(const at::Tensor& flat) const {
  const Transport& shards = *unit_->groups().shards;
  if (flat.dim() != 1 || flat.numel() % shards.size() != 0) {
    throw std::invalid_argument(c10::str("expected a flat tensor of ", shards.size(),
                                         " equal pieces, found shape ", flat.sizes()));
  }
  const std::int64_t piece = flat.numel() / shards.size();
  return flat.narrow(0, shards.rank() * piece, piece);
}

GradFuture Bucket::reduce_scatter(const at::Tensor& flat) {
  Transport& shards = *unit_->groups().shards;
  const at::Tensor input = flat.contiguous();
  const at::Tensor piece = own_piece(input);
  // A narrower dtype may leave the piece unaligned, so the result gets a buffer of its own.
  const auto bytes = static_cast<std::int64_t>(piece.nbytes());
  Call& call = calls_.emplace_back();
  call.scratch = memory_->lease(shards.scratch_bytes(bytes));
  call.input = input;
  call.result = piece.new_empty(piece.sizes());
  call.pending = shards.reduce_scatter({call.result}, {input}, call.scratch->bytes());
  call.sum_copies = !unit_->groups().copies->is_local();
  return GradFuture([this, &call] { return finish(call); });
}

GradFuture Bucket::all_reduce(const at::Tensor& tensor) {
  return start_all_reduce(tensor, c10d::ReduceOp::SUM);
}

GradFuture Bucket::all_reduce_max(const at::Tensor& tensor) {
  return start_all_reduce(tensor, c10d::ReduceOp::MAX);
}

GradFuture Bucket::start_all_reduce(const at::Tensor& tensor, c10d::ReduceOp::RedOpType op) {
  Call& call = calls_.emplace_back();
  call.result = tensor.contiguous();
  call.pending = unit_->groups().peers->all_reduce({call.result}, op);
  return GradFuture([this, &call] { return finish(call); });
}

bool Bucket::start_sum_over_copies(Call& call) const {
  if (!std::exchange(call.sum_copies, false)) {
    return false;
  }
  call.pending.wait();
  call.scratch.reset();
  call.input.reset();
  call.pending = unit_->groups().copies->all_reduce({call.result}, c10d::ReduceOp::SUM);
  return true;
}

bool Bucket::start_sums_over_copies() {
  bool started = false;
  for (Call& call : calls_) {
    started |= start_sum_over_copies(call);
  }
  return started;
}

at::Tensor Bucket::finish(Call& call) const {
  start_sum_over_copies(call);
  call.pending.wait();
  return call.result;
}

}  // namespace fsdp::detail

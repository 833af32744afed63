#include "runtime/bucket.h"

#include <list>
#include <stdexcept>
#include <utility>

namespace fsdp::detail {
namespace {

class Bucket final : public GradBucket {
 public:
  Bucket(const Unit& unit, Memory& memory, at::Tensor gradient, std::size_t segment)
      : unit_(&unit), memory_(&memory), gradient_(std::move(gradient)), segment_(segment) {}

  ~Bucket() override {
    try {
      for (Call& call : calls_) {
        finish(call);
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // The next collective fails too, and reports it.
    }
  }
  Bucket(const Bucket&) = delete;
  Bucket& operator=(const Bucket&) = delete;

  [[nodiscard]] const at::Tensor& gradient() const override { return gradient_; }
  [[nodiscard]] std::string unit() const override { return unit_->label(); }
  [[nodiscard]] int world_size() const override { return unit_->groups().world->size(); }

  [[nodiscard]] std::int64_t index() const override {
    constexpr std::int64_t kSegmentsPerUnit = 1024;
    return (unit_->id() * kSegmentsPerUnit) + static_cast<std::int64_t>(segment_);
  }

  [[nodiscard]] at::Tensor own_piece(const at::Tensor& flat) const override {
    const Transport& shards = *unit_->groups().shards;
    if (flat.dim() != 1 || flat.numel() % shards.size() != 0) {
      throw std::invalid_argument(c10::str("expected a flat tensor of ", shards.size(),
                                           " equal pieces, found shape ", flat.sizes()));
    }
    const std::int64_t piece = flat.numel() / shards.size();
    return flat.narrow(0, shards.rank() * piece, piece);
  }

  GradFuture reduce_scatter(const at::Tensor& flat) override {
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
    call.sum_copies = true;
    return GradFuture([this, &call] { return finish(call); });
  }

  GradFuture all_reduce(const at::Tensor& tensor) override {
    return start_all_reduce(tensor, c10d::ReduceOp::SUM);
  }

  GradFuture all_reduce_max(const at::Tensor& tensor) override {
    return start_all_reduce(tensor, c10d::ReduceOp::MAX);
  }

 private:
  struct Call {
    Lease scratch;
    at::Tensor input;
    at::Tensor result;
    Pending pending;
    bool sum_copies = false;
  };

  GradFuture start_all_reduce(const at::Tensor& tensor, c10d::ReduceOp::RedOpType op) {
    Call& call = calls_.emplace_back();
    call.result = tensor.contiguous();
    call.pending = unit_->groups().world->all_reduce({call.result}, op);
    return GradFuture([this, &call] { return finish(call); });
  }

  at::Tensor finish(Call& call) const {
    call.pending.wait();
    if (std::exchange(call.sum_copies, false)) {
      unit_->groups().copies->all_reduce({call.result}, c10d::ReduceOp::SUM).wait();
    }
    return call.result;
  }

  const Unit* unit_;
  Memory* memory_;
  at::Tensor gradient_;
  std::size_t segment_;
  std::list<Call> calls_;
};

}  // namespace

std::unique_ptr<GradBucket> make_bucket(const Unit& unit, Memory& memory, at::Tensor gradient,
                                        std::size_t segment) {
  return std::make_unique<Bucket>(unit, memory, std::move(gradient), segment);
}

}  // namespace fsdp::detail

#pragma once

#include <fsdp/comm_hook.h>

#include <cstddef>
#include <list>

#include "memory/memory.h"
#include "param/unit.h"

namespace fsdp::detail {

/// What a comm hook gets for one segment of a unit's reduce-scatter input. When it is destroyed, it
/// waits for any collective that the hook left behind.
class Bucket final : public GradBucket {
 public:
  Bucket(const Unit& unit, Memory& memory, at::Tensor gradient, std::size_t segment)
      : unit_(&unit), memory_(&memory), gradient_(std::move(gradient)), segment_(segment) {}
  ~Bucket() override;
  Bucket(const Bucket&) = delete;
  Bucket& operator=(const Bucket&) = delete;

  [[nodiscard]] const at::Tensor& gradient() const override { return gradient_; }
  [[nodiscard]] std::string unit() const override { return unit_->label(); }
  [[nodiscard]] int world_size() const override { return unit_->groups().peers->size(); }
  [[nodiscard]] std::int64_t index() const override;
  [[nodiscard]] at::Tensor own_piece(const at::Tensor& flat) const override;

  GradFuture reduce_scatter(const at::Tensor& flat) override;
  GradFuture all_reduce(const at::Tensor& tensor) override;
  GradFuture all_reduce_max(const at::Tensor& tensor) override;

  /// Follows each reduce-scatter by its all-reduce between the mesh's copies. Returns true if it
  /// has issued any, which can then overlap a further unit's backward.
  bool start_sums_over_copies();

 private:
  struct Call {
    Lease scratch;
    at::Tensor input;
    at::Tensor result;
    Pending pending;
    bool sum_copies = false;
  };

  GradFuture start_all_reduce(const at::Tensor& tensor, c10d::ReduceOp::RedOpType op);
  bool start_sum_over_copies(Call& call) const;
  at::Tensor finish(Call& call) const;

  const Unit* unit_;
  Memory* memory_;
  at::Tensor gradient_;
  std::size_t segment_;
  std::list<Call> calls_;
};

}  // namespace fsdp::detail

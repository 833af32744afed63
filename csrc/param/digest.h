#pragma once

// Digests of a tensor's values, for ranks to compare.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>

#include "memory/streams.h"

namespace fsdp::detail {

/// A digest that the tensor's device computes in stream order, so that the host need not wait.
class PendingDigest {
 public:
  /// The tensor must be dense, and no part of a sharded model.
  explicit PendingDigest(const at::Tensor& values);

  [[nodiscard]] bool is_ready() const { return arrival_->has_passed(); }
  /// Blocks the host until it is.
  [[nodiscard]] std::uint64_t get() const;

 private:
  at::Tensor summary_;  // On the host.
  std::shared_ptr<Mark> arrival_;
};

std::uint64_t digest_of(const at::Tensor& values);

}  // namespace fsdp::detail

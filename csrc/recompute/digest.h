#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "support/constant_digest.h"

namespace fsdp::detail::recompute {

/// Never 0, and comparable only within one process.
using Digest = std::uint64_t;

/// Which elements of its storage the tensor shows, and as what.
Digest digest_of_view(const at::Tensor& tensor);

/// Whether the host can read the tensor's memory at once, without an operator.
bool is_on_host(const at::Tensor& tensor);

// For such a tensor: the bytes from its first element to its last, and those of a whole storage.
Digest digest_of_bytes(const at::Tensor& tensor);
Digest digest_of_bytes(const c10::StorageImpl& storage);

}  // namespace fsdp::detail::recompute

#pragma once

#include "runtime/managed.h"
#include "runtime/memory.h"

namespace fsdp::detail {

/// Carries an operator's write to a handle on to the shards. Every rank must write to the
/// parameter, but not to the same elements: under `max_norm` each renormalizes the rows of its own
/// batch. An element takes its value from the lowest rank that changed it.
class HandleWrite {
 public:
  /// Before the operator. The unit stays pinned until after `commit`.
  HandleWrite(const Managed& handle, const Buffer& full);

  void commit();

 private:
  // The parameter's bytes, one row an element, so that any dtype and any NaN compare exactly.
  [[nodiscard]] at::Tensor elements(const Buffer& buffer, std::int64_t offset,
                                    std::int64_t bytes) const;
  [[nodiscard]] at::Tensor whole() const;

  const Managed* handle_;
  const Buffer* full_;
  at::Tensor before_;
};

}  // namespace fsdp::detail

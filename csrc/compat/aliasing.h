#pragma once

#include <ATen/core/Tensor.h>

namespace fsdp::compat {

/// `is_alias_of` would read their raw pointers.
inline bool share_storage(const at::Tensor& one, const at::Tensor& other) {
  return one.has_storage() && other.has_storage() &&
         one.storage().unsafeGetStorageImpl() == other.storage().unsafeGetStorageImpl();
}

}  // namespace fsdp::compat

#pragma once

#include <c10/core/Storage.h>

#include <cstddef>

namespace fsdp::detail {

/// CPU memory that costs nothing until it is touched, and goes back to the system when it is freed.
/// From `malloc`, each large block would leave a hole that the next small one splits, and the heap
/// would grow to the size of the model. Null if there is no room.
c10::Storage map_pages(std::size_t bytes);

}  // namespace fsdp::detail

#pragma once

#include <cstddef>
#include <functional>

namespace fsdp::test {

/// Replaces LibTorch's CPU allocator with one that fills new and freed memory with NaN, and reports
/// both. Call it once, before any tensor exists.
void watch_allocations(std::function<void(const void*, std::size_t)> on_allocate,
                       std::function<void(const void*)> on_free);

/// Every floating-point type reads these bytes as NaN.
inline constexpr int kNanByte = 0xff;

}  // namespace fsdp::test

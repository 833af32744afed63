#pragma once

// The test device's memory. It is the host's, but under addresses that the host can't follow, so
// code that reads a device pointer crashes as it would with a GPU.

#include <ATen/core/Tensor.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <cstddef>

namespace fsdp::sim {

/// Fills new memory and unfinished results. In every floating-point dtype it reads as NaN.
inline constexpr int kNanByte = 0xff;

/// As CUDA's does, it gives a freed block to the stream that allocated it, without a wait.
c10::DeviceAllocator& device_allocator();
c10::Allocator& pinned_allocator();

bool is_on_device(const void* data);

/// A CPU tensor over the same memory, which it doesn't keep alive.
at::Tensor host_alias(const at::Tensor& tensor);

/// Gives the storage a block of that size, with as much of its contents as fits.
void resize_storage(const c10::Storage& storage, std::size_t bytes);

}  // namespace fsdp::sim

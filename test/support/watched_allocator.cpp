#include "support/watched_allocator.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <malloc.h>

#include <cstring>
#include <utility>

namespace fsdp::test {
namespace {

struct WatchedAllocator final : c10::Allocator {
  static WatchedAllocator& instance() {
    static auto* const allocator = new WatchedAllocator;  // Tensors outlive statics.
    return *allocator;
  }

  static void release(void* data) {
    if (data != nullptr) {
      instance().on_free(data);
      std::memset(data, kNanByte, malloc_usable_size(data));
      c10::free_cpu(data);
    }
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    void* const data = c10::alloc_cpu(bytes);
    if (data != nullptr) {
      std::memset(data, kNanByte, bytes);
      on_allocate(data, bytes);
    }
    return {data, data, &release, c10::kCPU};
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  std::function<void(const void*, std::size_t)> on_allocate;
  std::function<void(const void*)> on_free;
};

}  // namespace

void watch_allocations(std::function<void(const void*, std::size_t)> on_allocate,
                       std::function<void(const void*)> on_free) {
  WatchedAllocator& allocator = WatchedAllocator::instance();
  allocator.on_allocate = std::move(on_allocate);
  allocator.on_free = std::move(on_free);
  c10::SetCPUAllocator(&allocator, /*priority=*/1);
}

}  // namespace fsdp::test

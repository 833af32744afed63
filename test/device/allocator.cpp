#include "device/allocator.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <tuple>
#include <utility>

#include "device/checker.h"
#include "device/runtime.h"

namespace fsdp::sim {
namespace {

// No address with this bit is valid, also where the processor ignores the top byte.
constexpr std::uintptr_t kDeviceBit = std::uintptr_t{1} << 54U;
constexpr std::size_t kBlockBytes = 512;

void* flip_address(const void* data) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(data) ^ kDeviceBit);
}

void copy_bytes(void* to, const void* from, std::size_t bytes, c10::Device device) {
  if (bytes > 0) {
    const auto span = [&](const void* data, bool written) {
      return Span{static_cast<const char*>(data), static_cast<const char*>(data) + bytes, written};
    };
    Checker::instance().launch(current_stream(device), "a copy of a storage",
                               std::array{span(from, false), span(to, true)});
    std::memcpy(flip_address(to), flip_address(from), bytes);
  }
}

struct Block {
  void* data;
  std::size_t bytes;
  c10::Stream stream;
  Clock last_uses{};
  std::size_t requested = 0;
};

class CachingAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    const c10::Stream stream = current_stream();
    if (bytes == 0) {
      return {nullptr, stream.device()};
    }
    std::unique_ptr<Block> block = take(stream, bytes);
    block->requested = bytes;
    Checker::instance().await(block->last_uses);
    Checker::instance().note_allocated(block->data, block->bytes, stream);
    std::memset(flip_address(block->data), kNanByte, block->bytes);
    void* const data = block->data;
    return {data, block.release(), &release, stream.device()};
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    copy_bytes(to, from, bytes, current_stream().device());
  }

  bool initialized() override { return true; }

  void emptyCache(c10::MempoolId_t /*pool*/) override {
    Checker::instance().wait_on_host(Checker::instance().record_all(), "emptyCache");
    const std::scoped_lock lock(mutex_);
    for (const auto& [key, block] : std::exchange(idle_, {})) {
      stats_[block->stream.device_index()].reserved_bytes[0].decrease(block->bytes);
      c10::free_cpu(flip_address(block->data));
    }
  }

  // It ignores memory that a tensor only borrows.
  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override {
    if (pointer.get_deleter() == &release) {
      Checker::instance().record_stream(pointer.get(), stream);
    }
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    const std::scoped_lock lock(mutex_);
    return stats_[device];
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    const std::scoped_lock lock(mutex_);
    stats_[device].requested_bytes[0].reset_accumulated();
    stats_[device].allocated_bytes[0].reset_accumulated();
    stats_[device].reserved_bytes[0].reset_accumulated();
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    const std::scoped_lock lock(mutex_);
    stats_[device].requested_bytes[0].reset_peak();
    stats_[device].allocated_bytes[0].reset_peak();
    stats_[device].reserved_bytes[0].reset_peak();
  }

  static CachingAllocator& instance() {
    static auto* const allocator = new CachingAllocator;  // Tensors outlive statics.
    return *allocator;
  }

 private:
  using Key = std::tuple<c10::DeviceIndex, c10::StreamId, std::size_t>;

  std::unique_ptr<Block> take(c10::Stream stream, std::size_t requested) {
    const std::size_t bytes = (requested + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
    const std::scoped_lock lock(mutex_);
    auto& stats = stats_[stream.device_index()];
    stats.requested_bytes[0].increase(requested);
    stats.allocated_bytes[0].increase(bytes);
    // The lowest address, as CUDA's takes it.
    const auto [first, end] = idle_.equal_range({stream.device_index(), stream.id(), bytes});
    if (const auto idle = std::ranges::min_element(
            first, end, {}, [](const auto& entry) { return entry.second->data; });
        idle != end) {
      return std::move(idle_.extract(idle).mapped());
    }
    stats.reserved_bytes[0].increase(bytes);
    return std::make_unique<Block>(Block{flip_address(c10::alloc_cpu(bytes)), bytes, stream});
  }

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    block->last_uses = Checker::instance().note_freed(block->data);
    CachingAllocator& self = instance();
    const std::scoped_lock lock(self.mutex_);
    auto& stats = self.stats_[block->stream.device_index()];
    stats.requested_bytes[0].decrease(block->requested);
    stats.allocated_bytes[0].decrease(block->bytes);
    const Key key{block->stream.device_index(), block->stream.id(), block->bytes};
    self.idle_.emplace(key, std::move(block));
  }

  std::mutex mutex_;
  std::multimap<Key, std::unique_ptr<Block>> idle_;
  std::map<c10::DeviceIndex, c10::CachingDeviceAllocator::DeviceStats> stats_;
};

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(std::size_t bytes) override {
    void* const data = c10::alloc_cpu(bytes);
    if (data != nullptr) {
      std::memset(data, kNanByte, bytes);
      Checker::instance().note_allocated(data, bytes, std::nullopt);
    }
    return {data, data, &release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  static void release(void* data) {
    Checker::instance().note_freed(data);
    c10::free_cpu(data);
  }
};

}  // namespace

c10::DeviceAllocator& device_allocator() {
  return CachingAllocator::instance();
}

c10::Allocator& pinned_allocator() {
  static auto* const allocator = new PinnedAllocator;
  return *allocator;
}

bool is_on_device(const void* data) {
  return (reinterpret_cast<std::uintptr_t>(data) & kDeviceBit) != 0;
}

at::Tensor host_alias(const at::Tensor& tensor) {
  const bool is_empty = tensor.numel() == 0;
  const void* const data = is_empty ? nullptr : tensor.storage().data();
  TORCH_CHECK(is_empty || is_on_device(data), "an illegal memory access was encountered");
  // A kernel may resize its output, which then moves into memory of the CPU's.
  c10::Storage storage(c10::Storage::use_byte_size_t(), is_empty ? 0 : tensor.storage().nbytes(),
                       c10::DataPtr(is_empty ? nullptr : flip_address(data), c10::kCPU),
                       c10::GetCPUAllocator(), /*resizable=*/true);
  at::Tensor alias = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     is_empty ? 0 : tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

void resize_storage(const c10::Storage& storage, std::size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const c10::DeviceGuard on(storage.device());
  c10::DataPtr block = device_allocator().allocate(bytes);
  copy_bytes(block.get(), storage.data(), std::min(bytes, storage.nbytes()), storage.device());
  storage.set_data_ptr_noswap(std::move(block));
  storage.set_nbytes(bytes);
}

}  // namespace fsdp::sim

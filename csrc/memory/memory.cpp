#include "memory/memory.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "compat/dispatch.h"

namespace fsdp::detail {

Buffer::Buffer(std::shared_ptr<MemoryState> state, at::Tensor bytes, const Request& request)
    : state_(std::move(state)),
      allocated_on_(state_->streams.current()),
      bytes_(std::move(bytes)),
      counted_(state_->counters, request) {}

// Pinned memory needs no wait: its allocator follows the copies.
Buffer::~Buffer() {
  try {
    if (counted_.request().place == Place::Device) {
      state_->streams.before_free(allocated_on_);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The device has failed or shut down, so nothing will reuse the memory.
  }
}

void* Buffer::at(std::int64_t offset) const {
  return static_cast<char*>(bytes_.data_ptr()) + offset;
}

at::Tensor Buffer::view(std::int64_t offset, at::ScalarType dtype, at::IntArrayRef sizes) const {
  return compat::tensor_over(bytes_.storage(), offset, dtype, sizes);
}

Memory::Memory(const Connection& connection)
    : device_(connection.device), has_pool_(device_.is_cpu()), group_(connection.group) {
  if (const BackendTraits& backend = traits_of(connection.group); backend.shares_memory) {
    shared_with_ = connection.group;
    is_forked_ = backend.make_fork_test();
  }
}

Memory::Memory(bool has_pool) : device_(at::kMeta), has_pool_(has_pool) {}

std::unique_ptr<Buffer> Memory::make(const Request& request, c10d::Backend* shared_with) {
  auto options = at::TensorOptions(device_).dtype(at::kByte);
  if (request.place != Place::Device && !device_.is_meta()) {
    options =
        options.device(at::kCPU).pinned_memory(request.place == Place::Pinned && !device_.is_cpu());
  }
  at::Tensor bytes = shared_with != nullptr && request.place == Place::Device &&
                             (device_.is_cpu() || request.bytes > 0)
                         ? shared_with->allocateTensor(request.bytes, options)
                         : at::empty({request.bytes}, options);
  ++state_->counters.allocations;
  return std::make_unique<Buffer>(state_, std::move(bytes), request);
}

std::shared_ptr<Buffer> Memory::allocate(std::int64_t bytes, Use use, Place place) {
  return make({bytes, use, place}, shared_with_.get());
}

std::shared_ptr<Buffer> Memory::allocate_private(const Request& request) {
  return make(request, nullptr);
}

Lease Memory::adopt(const at::Tensor& gradient) {
  return std::make_shared<Buffer>(state_, gradient,
                                  Request{static_cast<std::int64_t>(gradient.nbytes())});
}

// Sizes between two powers of two share buffers, which grow to the largest of them. So the pool
// settles after a step or two, and a small unit never occupies a large buffer.
std::pair<Memory::PoolKey, std::unique_ptr<Buffer>> Memory::take_from_pool(const Request& request) {
  const auto is_alike = [&](const auto& entry) {
    const auto [place, bytes, number] = entry.first;
    return place == request.place && std::bit_width(static_cast<std::uint64_t>(bytes)) ==
                                         std::bit_width(static_cast<std::uint64_t>(request.bytes));
  };
  const auto fitting = idle_.lower_bound({request.place, request.bytes, 0});
  if (fitting != idle_.end() && is_alike(*fitting)) {
    auto entry = idle_.extract(fitting);
    entry.mapped()->counted().move_to(request.use);
    return {entry.key(), std::move(entry.mapped())};
  }
  if (fitting != idle_.begin() && is_alike(*std::prev(fitting))) {
    idle_.erase(std::prev(fitting));
  }
  const PoolKey key(request.place, request.bytes, counters().allocations);
  return {key, make(request, shared_with_.get())};
}

Lease Memory::lease(std::int64_t bytes, Use use, Place place) {
  if (!has_pool_) {
    return allocate(bytes, use, place);
  }
  auto [key, buffer] = take_from_pool({bytes, use, place});
  keep_if_captured(*buffer);
  return {buffer.release(), [this, key = key](Buffer* returned) {
            std::unique_ptr<Buffer> idle(returned);
            if (has_pool_) {
              idle->counted().move_to(Use::Pool);
              idle_.emplace(key, std::move(idle));
            }
          }};
}

void Memory::start_pooling() {
  has_pool_ = true;
  if (!device_.is_cpu() && group_ && group_->getSize() > 1 &&
      group_->supportsTensorAlloc(device_.index())) {
    shared_with_ = group_;
  }
}

void Memory::stop_pooling() {
  if (!device_.is_cpu()) {
    has_pool_ = false;
    shared_with_.reset();
    trim();
  }
}

void Memory::keep_if_captured(const Buffer& buffer) {
  if (streams().is_capturing()) {
    captured_.try_emplace(buffer.at(0), buffer.bytes().storage());
  }
}

std::shared_ptr<Buffer> Recycler::take(Memory& memory, const Request& request) {
  std::shared_ptr<Buffer> buffer;
  std::erase_if(recent_, [&](const std::shared_ptr<Buffer>& each) {
    const bool is_idle = each.use_count() == 1 && each->bytes().storage().use_count() == 1;
    if (is_idle && each->size() == request.bytes &&
        each->counted().request().place == request.place) {
      buffer = each;
    }
    return is_idle;
  });
  buffer = buffer ? buffer : memory.allocate(request.bytes, request.use, request.place);
  if (memory.has_pool() && recent_.size() < 2) {
    recent_.push_back(buffer);
  }
  return buffer;
}

}  // namespace fsdp::detail

#include "runtime/memory.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "compat/dispatch.h"

namespace fsdp::detail {

void Gauge::add(std::int64_t amount) {
  const std::int64_t now = now_ += amount;
  if (amount > 0) {
    peak_ = std::max(peak_, now);
  }
}

Buffer::Buffer(std::shared_ptr<Ledger> ledger, c10::Device device, std::int64_t bytes)
    : ledger_(std::move(ledger)),
      allocated_on_(ledger_->order.current()),
      bytes_(at::empty({bytes}, at::TensorOptions(device).dtype(at::kByte))) {
  ++ledger_->allocations;
  ledger_->live.add(bytes);
}

Buffer::~Buffer() {
  ledger_->live.add(-size());
  try {
    ledger_->order.before_free(allocated_on_);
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
    : device_(connection.device),
      ledger_(std::make_shared<Ledger>(connection.streams)),
      on_return_(connection.on_pool_return) {}

void Memory::Return::operator()(Buffer* buffer) const {
  memory->pool_.emplace_back(buffer);
  if (memory->on_return_) {
    memory->on_return_(buffer->bytes());
  }
}

std::shared_ptr<Buffer> Memory::allocate(std::int64_t bytes) {
  return std::make_shared<Buffer>(ledger_, device_, bytes);
}

// Sizes between two powers of two share buffers, which grow to the largest of them. So the pool
// settles after a step or two, and a small unit never occupies a large buffer.
Lease Memory::lease(std::int64_t bytes) {
  const auto alike = [&](const std::unique_ptr<Buffer>& buffer) {
    return std::bit_width(static_cast<std::uint64_t>(buffer->size())) ==
           std::bit_width(static_cast<std::uint64_t>(bytes));
  };
  const auto fits = [&](const auto& buffer) { return alike(buffer) && buffer->size() >= bytes; };

  std::unique_ptr<Buffer> buffer;
  if (const auto found = std::ranges::find_if(pool_, fits); found != pool_.end()) {
    buffer = std::move(*found);
    pool_.erase(found);
  } else {
    if (const auto small = std::ranges::find_if(pool_, alike); small != pool_.end()) {
      pool_.erase(small);
    }
    buffer = std::make_unique<Buffer>(ledger_, device_, bytes);
  }
  return {buffer.release(), Return{this}};
}

}  // namespace fsdp::detail

#include "runtime/memory.h"

#include <ATen/ops/empty.h>

#include <utility>

#include "compat/dispatch.h"

namespace fsdp::detail {

Buffer::Buffer(std::shared_ptr<Ledger> ledger, c10::Device device, const Request& request)
    : ledger_(std::move(ledger)),
      allocated_on_(ledger_->order.current()),
      bytes_(request.place == Place::Device
                 ? at::empty({request.bytes}, at::TensorOptions(device).dtype(at::kByte))
                 : ledger_->order.host_bytes(request.bytes, request.place == Place::Pinned)),
      booking_(*ledger_, request) {
  ++ledger_->allocations;
}

Buffer::~Buffer() {
  try {
    if (booking_.request().place == Place::Device) {
      ledger_->order.before_free(allocated_on_);
    } else if (booking_.request().use == Use::Shards) {
      ledger_->order.finish_uploads();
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
    : device_(connection.device),
      ledger_(std::make_shared<Ledger>(connection.streams)),
      on_return_(connection.on_pool_return) {}

void Memory::Return::operator()(Buffer* buffer) const {
  memory->pool_.put(std::unique_ptr<Buffer>(buffer));
  if (memory->on_return_) {
    memory->on_return_(buffer->bytes());
  }
}

std::shared_ptr<Buffer> Memory::allocate(std::int64_t bytes, Use use, Place place) {
  return std::make_shared<Buffer>(ledger_, device_, Request{bytes, use, place});
}

Lease Memory::lease(std::int64_t bytes, Use use, Place place) {
  const Request request{bytes, use, place};
  std::unique_ptr<Buffer> buffer = pool_.take(request);
  if (!buffer) {
    buffer = std::make_unique<Buffer>(ledger_, device_, request);
  }
  return {buffer.release(), Return{this}};
}

}  // namespace fsdp::detail

#include "runtime/memory.h"

#include <ATen/ops/empty.h>

#include <utility>

#include "comm/shared_memory.h"
#include "compat/dispatch.h"

namespace fsdp::detail {
namespace {

at::Tensor new_bytes(const Ledger& ledger, c10::Device device, const Request& request,
                     c10d::Backend* shared_with) {
  if (request.place != Place::Device) {
    return ledger.order.host_bytes(request.bytes, request.place == Place::Pinned);
  }
  const auto options = at::TensorOptions(device).dtype(at::kByte);
  return shared_with != nullptr ? shared_with->allocateTensor(request.bytes, options)
                                : at::empty({request.bytes}, options);
}

}  // namespace

Buffer::Buffer(std::shared_ptr<Ledger> ledger, c10::Device device, const Request& request,
               c10d::Backend* shared_with)
    : ledger_(std::move(ledger)),
      allocated_on_(ledger_->order.current()),
      bytes_(new_bytes(*ledger_, device, request, shared_with)),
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
      shared_with_(is_shared_memory(connection.group) ? connection.group : Backend()),
      arena_(shared_with_ ? &shm::Arena::own() : nullptr),
      ledger_(std::make_shared<Ledger>(connection.streams)),
      on_return_(connection.on_pool_return) {}

void Memory::Return::operator()(Buffer* buffer) const {
  memory->pool_.put(std::unique_ptr<Buffer>(buffer));
  if (memory->on_return_) {
    memory->on_return_(buffer->bytes());
  }
}

std::shared_ptr<Buffer> Memory::allocate(std::int64_t bytes, Use use, Place place) {
  return std::make_shared<Buffer>(ledger_, device_, Request{bytes, use, place}, shared_with_.get());
}

std::shared_ptr<Buffer> Memory::allocate_private(const Request& request) {
  return std::make_shared<Buffer>(ledger_, device_, request, nullptr);
}

Lease Memory::lease(std::int64_t bytes, Use use, Place place) {
  const Request request{bytes, use, place};
  std::unique_ptr<Buffer> buffer = pool_.take(request);
  if (!buffer) {
    buffer = std::make_unique<Buffer>(ledger_, device_, request, shared_with_.get());
  }
  return {buffer.release(), Return{this}};
}

}  // namespace fsdp::detail

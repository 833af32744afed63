#pragma once

// Every byte that the engine holds: counted, and freed in stream order.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "comm/connect.h"
#include "comm/streams.h"
#include "runtime/accounts.h"
#include "runtime/pool.h"
#include "shm/arena.h"

namespace fsdp::detail {

/// What a buffer needs of its engine, which it may outlive.
struct Ledger : Accounts {
  explicit Ledger(std::shared_ptr<Streams> streams) : order(std::move(streams)) {}

  StreamOrder order;
  Gauge resident;
  std::int64_t allocations = 0;
};

class Buffer {
 public:
  /// If a group is given, the bytes come from its allocator.
  Buffer(std::shared_ptr<Ledger> ledger, c10::Device device, const Request& request,
         c10d::Backend* shared_with);
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  [[nodiscard]] const at::Tensor& bytes() const { return bytes_; }
  [[nodiscard]] std::int64_t size() const { return bytes_.numel(); }
  [[nodiscard]] void* at(std::int64_t offset) const;
  [[nodiscard]] at::Tensor view(std::int64_t offset, at::ScalarType dtype,
                                at::IntArrayRef sizes) const;
  [[nodiscard]] Booking& booking() { return booking_; }

 private:
  std::shared_ptr<Ledger> ledger_;
  c10::Stream allocated_on_;
  at::Tensor bytes_;
  Booking booking_;
};

/// Used under the engine's lock.
class Memory {
  struct Return {
    Memory* memory;
    void operator()(Buffer* buffer) const;
  };

 public:
  /// A buffer from the pool. Every collective on it must have been waited for when it goes back.
  using Lease = std::unique_ptr<Buffer, Return>;

  explicit Memory(const Connection& connection);

  [[nodiscard]] c10::Device device() const { return device_; }
  [[nodiscard]] Ledger& ledger() const { return *ledger_; }

  std::shared_ptr<Buffer> allocate(std::int64_t bytes, Use use = Use::Pool,
                                   Place place = Place::Device);

  /// One that the other ranks don't map. A collective on it costs a copy.
  std::shared_ptr<Buffer> allocate_private(const Request& request);

  /// Whether the other ranks map the buffers. The host then does all work on them itself, at once.
  [[nodiscard]] bool is_shared() const { return arena_ != nullptr; }

  /// Whether this process is a forked child, to which shared buffers are closed.
  [[nodiscard]] bool is_out_of_reach() const { return is_shared() && arena_->is_inherited(); }

  /// Holds at least `bytes`, and less than twice as many.
  Lease lease(std::int64_t bytes, Use use = Use::Pool, Place place = Place::Device);

  /// Frees the buffers that are not on lease.
  void trim() { pool_.clear(); }

 private:
  c10::Device device_;
  Backend shared_with_;
  const shm::Arena* arena_;
  std::shared_ptr<Ledger> ledger_;
  std::function<void(const at::Tensor&)> on_return_;
  Pool<Buffer> pool_;
};

using Lease = Memory::Lease;

}  // namespace fsdp::detail

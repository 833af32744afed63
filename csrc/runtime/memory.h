#pragma once

// Every byte that the engine holds on its device: counted, and freed in stream order.

#include <ATen/core/Tensor.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "comm/connect.h"
#include "comm/streams.h"

namespace fsdp::detail {

/// A figure and its peak. It may fall on any thread, but rises only under the engine's lock.
class Gauge {
 public:
  void add(std::int64_t amount);
  void reset_peak() { peak_ = now(); }
  [[nodiscard]] std::int64_t now() const { return now_; }
  [[nodiscard]] std::int64_t peak() const { return peak_; }

 private:
  std::atomic<std::int64_t> now_ = 0;
  std::int64_t peak_ = 0;
};

/// What a buffer needs of its engine, which it may outlive.
struct Ledger {
  explicit Ledger(std::shared_ptr<Streams> streams) : order(std::move(streams)) {}

  StreamOrder order;
  Gauge live;
  Gauge resident;
  std::int64_t allocations = 0;
};

class Buffer {
 public:
  Buffer(std::shared_ptr<Ledger> ledger, c10::Device device, std::int64_t bytes);
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  [[nodiscard]] const at::Tensor& bytes() const { return bytes_; }
  [[nodiscard]] std::int64_t size() const { return bytes_.numel(); }
  [[nodiscard]] void* at(std::int64_t offset) const;
  [[nodiscard]] at::Tensor view(std::int64_t offset, at::ScalarType dtype,
                                at::IntArrayRef sizes) const;

 private:
  std::shared_ptr<Ledger> ledger_;
  c10::Stream allocated_on_;
  at::Tensor bytes_;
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

  std::shared_ptr<Buffer> allocate(std::int64_t bytes);

  /// Holds at least `bytes`, and less than twice as many.
  Lease lease(std::int64_t bytes);

  /// Frees the buffers that are not on lease.
  void trim() { pool_.clear(); }

 private:
  c10::Device device_;
  std::shared_ptr<Ledger> ledger_;
  std::function<void(const at::Tensor&)> on_return_;
  std::vector<std::unique_ptr<Buffer>> pool_;
};

using Lease = Memory::Lease;

}  // namespace fsdp::detail

#pragma once

// Every byte that the engine holds: counted, and freed in stream order.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "comm/transport/connection.h"
#include "memory/counters.h"
#include "memory/streams.h"

namespace fsdp::detail {

/// What a buffer needs of its engine, which it may outlive.
struct MemoryState {
  explicit MemoryState(c10::Device device) : streams(device) {}

  Streams streams;
  MemoryCounters counters;
};

class Buffer {
 public:
  /// The tensor must be ready for use on the current stream, and to be freed there.
  Buffer(std::shared_ptr<MemoryState> state, at::Tensor bytes, const Request& request);
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  [[nodiscard]] const at::Tensor& bytes() const { return bytes_; }
  [[nodiscard]] std::int64_t size() const { return bytes_.numel(); }
  [[nodiscard]] void* at(std::int64_t offset) const;
  [[nodiscard]] at::Tensor view(std::int64_t offset, at::ScalarType dtype,
                                at::IntArrayRef sizes) const;
  [[nodiscard]] CountedBytes& counted() { return counted_; }

 private:
  std::shared_ptr<MemoryState> state_;
  c10::Stream allocated_on_;
  at::Tensor bytes_;
  CountedBytes counted_;
};

/// A buffer for part of a step. Every collective on it must have been waited for when it is
/// dropped.
using Lease = std::shared_ptr<Buffer>;

/// Used under the engine's lock.
///
/// On a GPU a lease goes back to the device's allocator, where activations can have it. The CPU has
/// no caching allocator: its pages would be faulted in again at every step, and the holes in the
/// heap would raise the peak. So there the engine keeps a pool of idle buffers.
class Memory {
 public:
  explicit Memory(const Connection& connection);

  /// For an estimate: its buffers are on the meta device, and have sizes but no memory.
  explicit Memory(bool has_pool);

  [[nodiscard]] c10::Device device() const { return device_; }
  [[nodiscard]] Streams& streams() const { return state_->streams; }
  [[nodiscard]] MemoryCounters& counters() const { return state_->counters; }

  std::shared_ptr<Buffer> allocate(std::int64_t bytes, Use use = Use::Pool,
                                   Place place = Place::Device);

  /// One that the other ranks don't map. A collective on it costs a copy.
  std::shared_ptr<Buffer> allocate_private(const Request& request);

  /// Counts a gradient that autograd has made, and frees it in stream order. `bytes()` is that
  /// tensor.
  Lease adopt(const at::Tensor& gradient);

  [[nodiscard]] bool has_pool() const { return has_pool_; }

  /// On a GPU too, until `stop_pooling`. A steady step then uses the same addresses each time. The
  /// buffers are registered with NCCL, if it offers memory for that.
  void start_pooling();
  void stop_pooling();

  /// If work on the buffer goes into a CUDA graph, its memory must last as long as the engine.
  void keep_if_captured(const Buffer& buffer);

  /// Whether this process is a forked child, to which shared buffers are closed.
  [[nodiscard]] bool is_out_of_reach() const { return is_forked_ && is_forked_(); }

  /// Holds at least `bytes`, and less than twice as many.
  Lease lease(std::int64_t bytes, Use use = Use::Pool, Place place = Place::Device);

  /// Frees the buffers that are not on lease.
  void trim() { idle_.clear(); }

 private:
  // The last member numbers the pool's buffers, so that the same need always picks the same one.
  using PoolKey = std::tuple<Place, std::int64_t, std::int64_t>;

  std::unique_ptr<Buffer> make(const Request& request, c10d::Backend* shared_with);
  std::pair<PoolKey, std::unique_ptr<Buffer>> take_from_pool(const Request& request);

  c10::Device device_;
  bool has_pool_;
  Backend group_;
  Backend shared_with_;  // The group, while the buffers come from it.
  std::function<bool()> is_forked_;
  std::shared_ptr<MemoryState> state_ = std::make_shared<MemoryState>(device_);
  std::map<PoolKey, std::unique_ptr<Buffer>> idle_;
  std::unordered_map<const void*, c10::Storage> captured_;
};

/// For buffers that the program gets and soon drops, one after another. On the CPU it uses the last
/// two again, since faulting new pages in takes longer than filling them.
class Recycler {
 public:
  std::shared_ptr<Buffer> take(Memory& memory, const Request& request);

 private:
  std::vector<std::shared_ptr<Buffer>> recent_;
};

}  // namespace fsdp::detail

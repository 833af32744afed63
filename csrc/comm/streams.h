#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

namespace fsdp::detail {

/// A point in a stream's work.
class Mark {
 public:
  virtual ~Mark() = default;

  /// Orders later work on the calling thread's stream after it. It never blocks the host.
  virtual void wait() = 0;
  virtual void wait_on_host() = 0;
};

enum class Direction : std::uint8_t { ToDevice, ToHost };

/// All that the engine knows of one device's streams and events. Tests replace it.
class Streams {
 public:
  virtual ~Streams() = default;

  /// The calling thread's stream.
  virtual c10::Stream current() = 0;

  /// Orders later work on `waiter` after what `other` holds now. It never blocks the host.
  virtual void wait(c10::Stream waiter, c10::Stream other) = 0;

  /// One for each direction, so that copies overlap with compute and with each other.
  virtual c10::Stream copy_stream(Direction direction) = 0;

  /// Queues work on the stream, and marks its end.
  virtual std::shared_ptr<Mark> run_on(c10::Stream stream, const std::function<void()>& work) = 0;

  /// Host memory for such copies.
  virtual at::Tensor host_bytes(std::int64_t count, bool pinned) = 0;
};

/// The real ones. The CPU has a single stream.
std::shared_ptr<Streams> device_streams(c10::Device device);

/// Puts all work on the engine's memory in one order, whichever streams the program uses. With one
/// stream it records no event. Any thread may call.
class StreamOrder {
 public:
  explicit StreamOrder(std::shared_ptr<Streams> streams) : streams_(std::move(streams)) {}

  [[nodiscard]] c10::Stream current() const { return streams_->current(); }

  /// Before work is queued: the current stream waits for the others that have queued any.
  void enter();

  /// After work was queued outside the engine's lock, which another thread's `enter` may have
  /// missed.
  void leave();

  /// The caching allocator hands freed memory to the stream that allocated it, without a wait.
  void before_free(c10::Stream allocated_on);

  /// Queues copies between host and device, after what the current stream holds now.
  std::shared_ptr<Mark> copy(Direction direction, const std::function<void()>& work);

  /// Before the host changes or frees memory that a copy to the device may still read.
  void finish_uploads();

  [[nodiscard]] at::Tensor host_bytes(std::int64_t count, bool pinned) const {
    return streams_->host_bytes(count, pinned);
  }

 private:
  void wait_for_busy(c10::Stream waiter);

  std::shared_ptr<Streams> streams_;
  std::mutex mutex_;
  std::vector<c10::Stream> busy_;
  std::shared_ptr<Mark> last_upload_;
};

}  // namespace fsdp::detail

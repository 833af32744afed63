#pragma once

#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include <memory>
#include <mutex>
#include <vector>

namespace fsdp::detail {

/// All that the engine knows of one device's streams and events. Tests replace it.
class Streams {
 public:
  virtual ~Streams() = default;

  /// The calling thread's stream.
  virtual c10::Stream current() = 0;

  /// Orders later work on `waiter` after what `other` holds now. It never blocks the host.
  virtual void wait(c10::Stream waiter, c10::Stream other) = 0;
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

 private:
  void wait_for_busy(c10::Stream waiter);

  std::shared_ptr<Streams> streams_;
  std::mutex mutex_;
  std::vector<c10::Stream> busy_;
};

}  // namespace fsdp::detail

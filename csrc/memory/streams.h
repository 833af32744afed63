#pragma once

// All that the engine knows of a device's streams and events. On the CPU, work is done when its
// call returns, and none of this does anything.

#include <c10/core/Device.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

namespace fsdp::detail {

/// The end of the work that a stream holds now.
class Mark {
 public:
  explicit Mark(c10::Stream stream);

  /// Orders later work on the stream after it. It never blocks the host.
  void wait(c10::Stream waiter) const;
  void wait_on_host() const;
  [[nodiscard]] bool has_passed() const { return !event_ || event_->query(); }

 private:
  std::optional<c10::Event> event_;
};

enum class Direction : std::uint8_t { ToDevice, ToHost };

/// Puts all work on the engine's memory in one order, whichever streams the program uses. With one
/// stream it records no event. Any thread may call.
class Streams {
 public:
  explicit Streams(c10::Device device) : device_(device), runtime_(device.type()) {}

  /// The calling thread's stream.
  [[nodiscard]] c10::Stream current() const { return runtime_.getStream(device_); }
  [[nodiscard]] bool is_capturing() const;

  /// Before work is queued: the current stream waits for the others that have queued any.
  void enter();

  /// After work was queued outside the engine's lock, which another thread's `enter` may have
  /// missed.
  void leave();

  /// The caching allocator hands freed memory to the stream that allocated it, without a wait.
  void before_free(c10::Stream allocated_on);

  /// Queues copies between host and device, after what the current stream holds now. Each direction
  /// has a stream of its own, so that they overlap with compute and with each other.
  std::shared_ptr<Mark> copy(Direction direction, const std::function<void()>& work);

  /// Before the host changes memory that a copy to the device may still read.
  void finish_uploads();

 private:
  c10::Stream copy_stream(Direction direction);
  void wait_for_busy(c10::Stream waiter);

  c10::Device device_;
  c10::impl::VirtualGuardImpl runtime_;
  std::mutex mutex_;
  std::map<Direction, c10::Stream> copy_streams_;
  std::vector<c10::Stream> busy_;
  std::shared_ptr<Mark> last_upload_;
};

}  // namespace fsdp::detail

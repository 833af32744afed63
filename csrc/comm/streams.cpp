#include "comm/streams.h"

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>

namespace fsdp::detail {
namespace {

class DeviceStreams final : public Streams {
 public:
  explicit DeviceStreams(c10::Device device) : device_(device), runtime_(device.type()) {}

  c10::Stream current() override { return runtime_.getStream(device_); }

  void wait(c10::Stream waiter, c10::Stream other) override {
    c10::Event event(device_.type());
    event.record(other);
    event.block(waiter);
  }

 private:
  c10::Device device_;
  c10::impl::VirtualGuardImpl runtime_;
};

}  // namespace

std::shared_ptr<Streams> device_streams(c10::Device device) {
  return std::make_shared<DeviceStreams>(device);
}

void StreamOrder::enter() {
  const c10::Stream stream = current();
  const std::scoped_lock lock(mutex_);
  wait_for_busy(stream);
  busy_.assign(1, stream);
}

void StreamOrder::leave() {
  const c10::Stream stream = current();
  const std::scoped_lock lock(mutex_);
  if (std::ranges::find(busy_, stream) == busy_.end()) {
    busy_.push_back(stream);
  }
}

void StreamOrder::before_free(c10::Stream allocated_on) {
  const std::scoped_lock lock(mutex_);
  wait_for_busy(allocated_on);
}

void StreamOrder::wait_for_busy(c10::Stream waiter) {
  for (const c10::Stream stream : busy_) {
    if (stream != waiter) {
      streams_->wait(waiter, stream);
    }
  }
}

}  // namespace fsdp::detail

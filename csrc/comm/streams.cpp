#include "comm/streams.h"

#include <ATen/ops/empty.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <map>
#include <utility>

namespace fsdp::detail {
namespace {

// On the CPU, work is done when its call returns.
class DeviceMark final : public Mark {
 public:
  explicit DeviceMark(c10::Stream stream) : device_(stream.device()), event_(device_.type()) {
    if (!device_.is_cpu()) {
      event_.record(stream);
    }
  }

  void wait() override {
    if (!device_.is_cpu()) {
      event_.block(c10::impl::VirtualGuardImpl(device_.type()).getStream(device_));
    }
  }

  void wait_on_host() override {
    if (!device_.is_cpu()) {
      event_.synchronize();
    }
  }

 private:
  c10::Device device_;
  c10::Event event_;
};

class DeviceStreams final : public Streams {
 public:
  explicit DeviceStreams(c10::Device device) : device_(device), runtime_(device.type()) {}

  c10::Stream current() override { return runtime_.getStream(device_); }

  void wait(c10::Stream waiter, c10::Stream other) override {
    c10::Event event(device_.type());
    event.record(other);
    event.block(waiter);
  }

  c10::Stream copy_stream(Direction direction) override {
    if (device_.is_cpu()) {
      return current();
    }
    if (!copy_streams_.contains(direction)) {
      copy_streams_.emplace(direction,
                            runtime_.getStreamFromGlobalPool(device_, /*isHighPriority=*/true));
    }
    return copy_streams_.at(direction);
  }

  std::shared_ptr<Mark> run_on(c10::Stream stream, const std::function<void()>& work) override {
    const c10::StreamGuard on(stream);
    work();
    return std::make_shared<DeviceMark>(stream);
  }

  at::Tensor host_bytes(std::int64_t count, bool pinned) override {
    return at::empty({count},
                     at::TensorOptions(at::kByte).pinned_memory(pinned && !device_.is_cpu()));
  }

 private:
  c10::Device device_;
  c10::impl::VirtualGuardImpl runtime_;
  std::map<Direction, c10::Stream> copy_streams_;  // Under the engine's lock.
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

std::shared_ptr<Mark> StreamOrder::copy(Direction direction, const std::function<void()>& work) {
  const c10::Stream stream = streams_->copy_stream(direction);
  if (stream != current()) {
    streams_->wait(stream, current());
  }
  std::shared_ptr<Mark> end = streams_->run_on(stream, work);
  const std::scoped_lock lock(mutex_);
  last_upload_ = direction == Direction::ToDevice ? end : last_upload_;
  return end;
}

void StreamOrder::finish_uploads() {
  const std::scoped_lock lock(mutex_);
  if (const auto upload = std::exchange(last_upload_, nullptr)) {
    upload->wait_on_host();
  }
}

void StreamOrder::wait_for_busy(c10::Stream waiter) {
  for (const c10::Stream stream : busy_) {
    if (stream != waiter) {
      streams_->wait(waiter, stream);
    }
  }
}

}  // namespace fsdp::detail

#include "memory/streams.h"

#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <utility>

#include "compat/gpus.h"

namespace fsdp::detail {
namespace {

bool has_streams(c10::Device device) {
  return !device.is_cpu() && !device.is_meta();
}

}  // namespace

Mark::Mark(c10::Stream stream) {
  if (has_streams(stream.device())) {
    event_.emplace(stream.device_type()).record(stream);
  }
}

void Mark::wait(c10::Stream waiter) const {
  if (event_) {
    event_->block(waiter);
  }
}

void Mark::wait_on_host() const {
  if (event_) {
    event_->synchronize();
  }
}

bool Streams::is_capturing() const {
  return has_streams(device_) && compat::gpus().is_capturing(current());
}

void Streams::enter() {
  if (!has_streams(device_)) {
    return;
  }
  const c10::Stream stream = current();
  const std::scoped_lock lock(mutex_);
  wait_for_busy(stream);
  busy_.assign(1, stream);
}

void Streams::leave() {
  if (!has_streams(device_)) {
    return;
  }
  const c10::Stream stream = current();
  const std::scoped_lock lock(mutex_);
  if (std::ranges::find(busy_, stream) == busy_.end()) {
    busy_.push_back(stream);
  }
}

void Streams::before_free(c10::Stream allocated_on) {
  const std::scoped_lock lock(mutex_);
  wait_for_busy(allocated_on);
}

c10::Stream Streams::copy_stream(Direction direction) {
  if (!has_streams(device_)) {
    return current();
  }
  const std::scoped_lock lock(mutex_);
  if (!copy_streams_.contains(direction)) {
    copy_streams_.emplace(direction,
                          runtime_.getStreamFromGlobalPool(device_, /*isHighPriority=*/true));
  }
  return copy_streams_.at(direction);
}

std::shared_ptr<Mark> Streams::copy(Direction direction, const std::function<void()>& work) {
  const c10::Stream stream = copy_stream(direction);
  Mark(current()).wait(stream);
  const c10::StreamGuard on(stream);
  work();
  auto end = std::make_shared<Mark>(stream);
  const std::scoped_lock lock(mutex_);
  last_upload_ = direction == Direction::ToDevice ? end : last_upload_;
  return end;
}

void Streams::finish_uploads() {
  const std::scoped_lock lock(mutex_);
  if (const auto upload = std::exchange(last_upload_, nullptr)) {
    upload->wait_on_host();
  }
}

// No event may cross the edge of a CUDA graph. The program orders the whole graph by its launch.
void Streams::wait_for_busy(c10::Stream waiter) {
  const auto is_capturing = compat::gpus().is_capturing;
  for (const c10::Stream stream : busy_) {
    if (stream != waiter && is_capturing(stream) == is_capturing(waiter)) {
      Mark(stream).wait(waiter);
    }
  }
}

}  // namespace fsdp::detail

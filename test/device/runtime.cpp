#include "device/runtime.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/env.h>

#include <array>
#include <atomic>
#include <string>
#include <utility>

#include "device/allocator.h"
#include "device/checker.h"
#include "device/generator.h"

namespace fsdp::sim {
namespace {

constexpr int kMostDevices = 8;
constexpr int kPooledStreams = 32;

// NOLINTBEGIN(*-avoid-non-const-global-variables): a GPU's runtime has just such state.
thread_local c10::DeviceIndex thread_device = 0;
thread_local std::array<c10::StreamId, kMostDevices> thread_streams{};
std::atomic<c10::StreamId> captured_stream = -1;
// NOLINTEND(*-avoid-non-const-global-variables)

c10::DeviceIndex checked_index(c10::DeviceIndex index) {
  TORCH_CHECK(index < device_count(), "invalid device ordinal ", +index);
  return index < 0 ? thread_device : index;
}

c10::Stream stream_on(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, {kType, checked_index(device.index())}, id);
}

struct Event {
  Clock clock;
  bool is_captured = false;
};

// CUDA refuses to mix work inside a graph with work outside it.
const Clock& clock_of(void* event, bool is_captured) {
  const Event& recorded = *static_cast<const Event*>(event);
  if (recorded.is_captured != is_captured) {
    Checker::instance().fault("an event crosses the edge of a graph");
  }
  return recorded.clock;
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  [[nodiscard]] c10::DeviceType type() const override { return kType; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(device_count());
  }
  [[nodiscard]] c10::Device getDevice() const override { return {kType, thread_device}; }
  void setDevice(c10::Device device) const override {
    thread_device = checked_index(device.index());
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    thread_device = device.index();
  }
  [[nodiscard]] c10::Device exchangeDevice(c10::Device device) const override {
    return {kType, std::exchange(thread_device, checked_index(device.index()))};
  }

  [[nodiscard]] c10::Stream getStream(c10::Device device) const override {
    return current_stream(device);
  }
  [[nodiscard]] c10::Stream getDefaultStream(c10::Device device) const override {
    return stream_on(device, 0);
  }
  [[nodiscard]] c10::Stream getStreamFromGlobalPool(c10::Device device,
                                                    bool is_high_priority) const override {
    static std::array<std::atomic<int>, 2> taken{};
    const int pool = is_high_priority ? 1 : 0;
    return stream_on(device, 1 + (pool * kPooledStreams) + (taken.at(pool)++ % kPooledStreams));
  }
  [[nodiscard]] c10::Stream getNewStream(c10::Device device, int priority) const override {
    return getStreamFromGlobalPool(device, priority < 0);
  }
  [[nodiscard]] c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_on(stream.device(),
                     std::exchange(thread_streams.at(stream.device_index()), stream.id()));
  }
  [[nodiscard]] bool queryStream(const c10::Stream& stream) const override {
    return Checker::instance().has_happened(Checker::instance().record(stream));
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    Checker::instance().wait_on_host(Checker::instance().record(stream), "Stream::synchronize");
  }
  void synchronizeDevice(c10::DeviceIndex /*index*/) const override {
    Checker::instance().wait_on_host(Checker::instance().record_all(), "synchronizeDevice");
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    device_allocator().recordStream(data, stream);
  }

  // An event that was never recorded is null, and has happened.
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex index,
              c10::EventFlag /*flag*/) const override {
    TORCH_CHECK(index < 0 || index == stream.device_index(), "the event is of another device");
    destroyEvent(
        std::exchange(*event, new Event{Checker::instance().record(stream), is_capturing(stream)}),
        index);
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr) {
      Checker::instance().wait(stream, clock_of(event, is_capturing(stream)));
    }
  }
  bool queryEvent(void* event) const override {
    return event == nullptr || Checker::instance().has_happened(clock_of(event, false));
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) {
      Checker::instance().wait_on_host(clock_of(event, false), "Event::synchronize");
    }
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return true; }
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex index) const override {
    return device_allocator().getDeviceStats(index).reserved_bytes[0].peak > 0;
  }

  [[nodiscard]] c10::DeviceIndex deviceCount() const override { return Guard().deviceCount(); }
  [[nodiscard]] c10::DeviceIndex getCurrentDevice() const override { return thread_device; }
  void setCurrentDevice(c10::DeviceIndex index) const override {
    thread_device = checked_index(index);
  }
  [[nodiscard]] c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
    return std::exchange(thread_device, checked_index(index));
  }
  [[nodiscard]] c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override {
    return exchangeDevice(index);
  }

  [[nodiscard]] const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(checked_index(index));
  }
  [[nodiscard]] at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return new_generator(checked_index(index));
  }

  at::Device getDeviceFromPtr(void* /*data*/) const override { return {kType, thread_device}; }
  bool isPinnedPtr(const void* data) const override { return Checker::instance().is_pinned(data); }
  [[nodiscard]] c10::Allocator* getPinnedMemoryAllocator() const override {
    return &pinned_allocator();
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, std::size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

}  // namespace

int device_count() {
  static const int count =
      std::min(std::stoi(c10::utils::get_env("FSDP_TEST_GPUS").value_or("4")), kMostDevices);
  return count;
}

c10::Stream current_stream(c10::Device device) {
  return stream_on(device, thread_streams.at(checked_index(device.index())));
}

void set_capturing(bool capturing) {
  captured_stream = capturing ? current_stream().id() : -1;
}

bool is_capturing(c10::Stream stream) {
  return stream.id() == captured_stream;
}

void register_runtime() {
  c10::register_privateuse1_backend("sim");
  const c10::impl::DeviceGuardImplRegistrar registrar(kType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::SetAllocator(kType, &device_allocator());
}

}  // namespace fsdp::sim

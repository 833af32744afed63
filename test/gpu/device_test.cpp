// The test device itself: it must show each fault that it stands for, and none in a sound program.

#include <c10/core/DeviceGuard.h>

#include <thread>

#include "device/runtime.h"
#include "gpu/on_streams.h"

namespace fsdp::test {
namespace {

std::size_t faults_of(const std::function<void()>& first, bool wait,
                      const std::function<void()>& second) {
  fork_and_join([&] {
    on_another_thread(1, first);
    if (wait) {
      order(2, 1);
    }
    on_another_thread(2, second);
  });
  return sim::take_faults().size();
}

TEST_CASE("the checker finds races and host waits, and nothing in ordered work", "[.device]") {
  const Tensor tensor = torch::zeros({8}, device());
  const auto read = [&] { tensor.sum(); };
  const auto write = [&] { tensor.add_(1); };
  REQUIRE(faults_of(write, false, read) > 0);
  REQUIRE(faults_of(read, false, write) > 0);
  REQUIRE(faults_of(write, true, read) == 0);
  REQUIRE(faults_of(read, false, read) == 0);
  REQUIRE(faults_of([&] { tensor[0].add_(1); }, false, [&] { tensor[1].add_(1); }) == 0);

  sim::forbid_host_waits(true);
  tensor.sum().item<float>();
  sim::forbid_host_waits(false);
  REQUIRE_FALSE(sim::take_faults().empty());
}

TEST_CASE("the allocator gives a block back to its stream, unless another is on record",
          "[.device]") {
  for (const bool recorded : {false, true}) {
    Tensor tensor;
    const void* address = nullptr;
    const auto make = [&] {
      tensor = torch::zeros({12'345}, device());
      address = tensor.data_ptr();
    };
    const auto read_and_free = [&] {
      tensor.sum();
      if (recorded) {
        tensor.record_stream(stream(2));
      }
      tensor.reset();
    };
    REQUIRE((faults_of(make, true, read_and_free) == 0) == recorded);
    REQUIRE(torch::empty({12'345}, device()).data_ptr() != address);
    const c10::StreamGuard on(stream(1));
    REQUIRE(torch::empty({12'345}, device()).data_ptr() == address);
  }
}

TEST_CASE("the host may touch pinned memory only once its copy has ended", "[.device]") {
  for (const bool waits : {false, true}) {
    const Tensor pinned = torch::ones({8}).pin_memory();
    REQUIRE(pinned.is_pinned());
    pinned.to(device(), /*non_blocking=*/true);
    if (waits) {
      stream(0).synchronize();
    }
    pinned.zero_();
    REQUIRE(sim::take_faults().empty() == waits);
  }
}

TEST_CASE("devices have indices, and don't mix", "[.device]") {
  REQUIRE(device().index() == rank() % sim::device_count());
  const Tensor own = torch::ones({2}, device());
  for (int index = 0; index < sim::device_count(); ++index) {
    if (const c10::Device other(sim::kType, static_cast<c10::DeviceIndex>(index));
        other != device()) {
      REQUIRE_THROWS_WITH(own + own.to(other), ContainsSubstring("same device"));
    }
  }
  REQUIRE_THROWS_WITH(own + own.cpu(), ContainsSubstring("same device"));
  REQUIRE((own + torch::tensor(2)).sum().item<float>() == 6);
}

TEST_CASE("backward runs on a thread of the device", "[.device]") {
  const Tensor leaf = torch::ones({2}, device()).requires_grad_();
  std::thread::id in_backward = std::this_thread::get_id();
  leaf.register_hook([&](const Tensor& /*gradient*/) { in_backward = std::this_thread::get_id(); });
  leaf.sum().backward();
  REQUIRE(in_backward != std::this_thread::get_id());
}

}  // namespace
}  // namespace fsdp::test

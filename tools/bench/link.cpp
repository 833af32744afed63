#include "link.h"

#include <torch/csrc/distributed/c10d/FakeProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <thread>
#include <utility>

namespace bench {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

struct Link {
  double bandwidth = 1e9;
  Clock::time_point free_at;
  Seconds busy{};
};

Link& link() {
  static Link instance;
  return instance;
}

#ifdef BENCH_HAS_FAKE_GROUP

constexpr std::chrono::microseconds kLatency(100);

class Transfer final : public c10d::FakeWork {
 public:
  explicit Transfer(double bytes) {
    const Seconds time = kLatency + Seconds(bytes / link().bandwidth);
    link().busy += time;
    end_ = link().free_at =
        std::max(link().free_at, Clock::now()) + std::chrono::round<Clock::duration>(time);
  }

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    std::this_thread::sleep_until(end_);
    return true;
  }

 private:
  Clock::time_point end_;
};

class SlowGroup final : public c10d::FakeProcessGroup {
 public:
  explicit SlowGroup(int size) : FakeProcessGroup(0, size, c10::make_intrusive<Options>()) {}

  [[nodiscard]] bool supportsCoalescing() const override { return false; }

  c10::intrusive_ptr<c10d::Work> _allgather_base(
      at::Tensor& /*full*/, at::Tensor& piece, const c10d::AllgatherOptions& /*options*/) override {
    return send_to_each(piece);
  }

  c10::intrusive_ptr<c10d::Work> _reduce_scatter_base(
      at::Tensor& piece, at::Tensor& /*full*/,
      const c10d::ReduceScatterOptions& /*options*/) override {
    return send_to_each(piece);
  }

 private:
  c10::intrusive_ptr<c10d::Work> send_to_each(const at::Tensor& piece) {
    return c10::make_intrusive<Transfer>(static_cast<double>(piece.nbytes()) * (getSize() - 1));
  }
};

c10::intrusive_ptr<c10d::Backend> make_group(int size, bool slow) {
  if (slow) {
    return c10::make_intrusive<SlowGroup>(size);
  }
  return c10d::FakeProcessGroup::_create_internal(0, size);
}

#else

c10::intrusive_ptr<c10d::Backend> make_group(int /*size*/, bool /*slow*/) {
  throw std::runtime_error(
      "--overlap and --overhead need c10d's fake group in C++, and this LibTorch has it only in "
      "Python. Unset FSDP_TORCH to run them.");
}

#endif

}  // namespace

c10::intrusive_ptr<c10d::Backend> fake_group(int size) {
  return make_group(size, /*slow=*/false);
}

c10::intrusive_ptr<c10d::Backend> slow_group(int size) {
  return make_group(size, /*slow=*/true);
}

}  // namespace bench

void register_slow_group(int size) {
  // The registry doesn't keep it alive.
  static const auto group = c10::make_intrusive<c10d::ProcessGroup>(0, size);
  group->setBackend(c10::kCPU, c10d::ProcessGroup::BackendType::CUSTOM, bench::slow_group(size));
  c10d::register_process_group("slow", group);
}

void set_link_bandwidth(double bytes_a_second) {
  bench::link().bandwidth = bytes_a_second;
}

double take_link_seconds() {
  return std::exchange(bench::link().busy, {}).count();
}

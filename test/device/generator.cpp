#include "device/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <c10/util/ScopeExit.h>

#include <array>
#include <cstring>
#include <mutex>
#include <vector>

#include "compat/generator.h"
#include "device/runtime.h"
#include "support/hash.h"

namespace fsdp::sim {
namespace {

constexpr std::uint64_t kOffsetStep = 4;

class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::DeviceIndex index)
      : GeneratorImpl({kType, index}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(std::uint64_t seed) override { state_ = {seed, 0}; }
  [[nodiscard]] std::uint64_t current_seed() const override { return state_[0]; }
  std::uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return current_seed();
  }

  void set_offset(std::uint64_t offset) override {
    TORCH_CHECK(offset % kOffsetStep == 0, "offset must be a multiple of 4");
    state_[1] = offset;
  }
  [[nodiscard]] std::uint64_t get_offset() const override { return state_[1]; }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof(state_), "RNG state is wrong size");
    std::memcpy(state_.data(), state.data(), sizeof(state_));
  }
  [[nodiscard]] c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({sizeof(state_)}, at::kByte);
    std::memcpy(state.data_ptr(), state_.data(), sizeof(state_));
    return state.getIntrusivePtr();
  }

 protected:
  [[nodiscard]] Generator* clone_impl() const override {
    auto* const copy = new Generator(device().index());
    copy->state_ = state_;
    return copy;
  }

 private:
  std::array<std::uint64_t, 2> state_{c10::default_rng_seed_val, 0};
};

}  // namespace

const at::Generator& default_generator(c10::DeviceIndex index) {
  static const auto* const generators = [] {
    auto* const all = new std::vector<at::Generator>;
    for (int each = 0; each < device_count(); ++each) {
      all->push_back(new_generator(static_cast<c10::DeviceIndex>(each)));
    }
    return all;
  }();
  return generators->at(index);
}

at::Generator new_generator(c10::DeviceIndex index) {
  return at::make_generator<Generator>(index);
}

void draw_from(at::Generator generator, const std::function<void()>& kernel) {
  TORCH_CHECK(generator.device().type() == kType, "Expected a 'sim' device type for generator but ",
              "found '", generator.device().type(), "'");
  static std::mutex one_at_a_time;
  const std::scoped_lock lock(one_at_a_time);
  at::Generator cpu = at::detail::getDefaultCPUGenerator();
  const auto put_back = c10::make_scope_exit(
      [&, before = compat::generator_state(cpu)] { compat::set_generator_state(cpu, before); });
  cpu.set_current_seed(
      detail::stable_hash(std::array{generator.current_seed(), generator.get_offset()}));
  generator.set_offset(generator.get_offset() + kOffsetStep);
  kernel();
}

}  // namespace fsdp::sim

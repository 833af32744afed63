#include "comm/transport/backend_traits.h"

#include <array>

#include "comm/shm/arena.h"
#include "comm/shm/backend.h"
#include "comm/shm/sum.h"

namespace fsdp::detail {
namespace {

void copy_to_shared_memory(const at::Tensor& source, double scale, void* target) {
  const at::ScalarType dtype = source.scalar_type();
  shm::sum(std::array{static_cast<const char*>(source.const_data_ptr())}, dtype, source.numel(),
           scale, {.data = static_cast<char*>(target), .dtype = dtype, .bypasses_cache = true});
}

std::function<bool()> test_for_inherited_arena() {
  return [&arena = shm::Arena::own()] { return arena.is_inherited(); };
}

constexpr BackendTraits kNccl{.runs_on_device = true, .can_be_made = true};
constexpr BackendTraits kGloo{.prefers_pairwise = true,
                              .has_blocking_waits = true,
                              .can_be_made = true,
                              .has_host_timeout = true,
                              .break_waits = &compat::sever};

constexpr BackendTraits shared_memory_traits(bool is_on_one_host) {
  return {.shares_memory = true,
          .is_on_one_host = is_on_one_host,
          .has_host_timeout = true,
          .can_sum = &shm::can_sum,
          .copy_for_peers = &copy_to_shared_memory,
          .make_fork_test = &test_for_inherited_arena,
          .break_waits = [](c10d::Backend& backend) { backend.abort(); }};
}

constexpr BackendTraits kSharedMemory = shared_memory_traits(/*is_on_one_host=*/true);
constexpr BackendTraits kTwoLevel = shared_memory_traits(/*is_on_one_host=*/false);
constexpr BackendTraits kFake{.is_fake = true};
constexpr BackendTraits kUnknown{};

}  // namespace

const BackendTraits& traits_of_backend(std::string_view name) {
  if (name.starts_with("nccl")) {  // Its successor in LibTorch 2.16 has a longer name.
    return kNccl;
  }
  if (name == "gloo") {
    return kGloo;
  }
  if (name == shm::kName) {
    return kSharedMemory;
  }
  if (name == shm::kTwoLevelName) {
    return kTwoLevel;
  }
  return name == "fake" ? kFake : kUnknown;
}

const BackendTraits& traits_of(const compat::Backend& backend) {
  return backend ? traits_of_backend(backend->getBackendName()) : kUnknown;
}

}  // namespace fsdp::detail

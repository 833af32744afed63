#pragma once

// The test device: a simulated GPU, registered as PrivateUse1 under the name "sim". Host memory and
// CPU kernels lie behind it, but it has what makes a GPU different: indices, streams and events, a
// caching allocator, pinned memory, a thread of autograd's own, and a backend that acts as NCCL.
//
// Loading this library with FSDP_TEST_DEVICE=sim installs it in the place of CUDA.
// FSDP_TEST_GPUS sets the number of devices.

#include <c10/core/Device.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace fsdp::sim {

inline constexpr c10::DeviceType kType = c10::kPrivateUse1;

bool is_installed();

/// The races and forbidden waits since the last call. Any that are left at exit fail the process.
std::vector<std::string> take_faults();

/// While set, anything that makes the host wait for the device is a fault.
void forbid_host_waits(bool forbid);

/// Acts as if the calling thread's stream were being captured into a graph, or no longer. Its work
/// still runs, but an event that crosses the graph's edge, or that the host looks at, is a fault.
void set_capturing(bool capturing);

/// The work runs once, when the next kernel that uses a handle, a shard or a gradient has left the
/// engine's lock but is not yet on its stream.
void before_next_kernel(std::function<void()> work);

/// What the device has been asked to do since the process began.
struct Counters {
  std::int64_t kernels = 0;
  std::int64_t kernel_bytes = 0;  ///< Read and written.

  /// Collectives that a stream waited for before it had been given any kernel to run meanwhile.
  std::int64_t exposed_collectives = 0;

  /// Allocated through the backend, which NCCL would have registered.
  std::int64_t registered_bytes = 0;
};
Counters counters();

/// A digest of the kernels and collectives since the last call, with their addresses, in order.
std::uint64_t take_work_digest();

/// While one lives, the checker also sees what the thread's CPU operators do to pinned memory.
/// Autograd's threads inherit that.
class WatchHost {
 public:
  WatchHost();

 private:
  c10::impl::ForceDispatchKeyGuard restore_keys_;
};

}  // namespace fsdp::sim

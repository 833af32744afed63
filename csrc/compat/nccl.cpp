#include <c10/cuda/CUDAFunctions.h>

// Newer LibTorch replaces the class with a rewrite that has the same constructor and options.
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using Nccl = c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using Nccl = c10d::nccl2::ProcessGroupNCCL;
#endif

#include "compat/backends.h"

namespace fsdp::compat {

int nccl_device_count() {
  return c10::cuda::device_count();
}

Backend create_nccl(const GroupSpec& spec, c10::Device device) {
  // At high priority a prefetch starts at once, though compute kernels fill the GPU.
  auto options = Nccl::Options::create(/*is_high_priority_stream=*/true);
  options->timeout = spec.timeout;
  options->group_name = spec.name;
  Backend group = c10::make_intrusive<Nccl>(spec.store, spec.rank, spec.size, options);
  // Connecting lazily would block the first gather until every rank had reached it.
  group->setBoundDeviceId(device);
  group->eagerConnectSingleDevice(device);
  return group;
}

}  // namespace fsdp::compat

#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>

// Newer LibTorch replaces the class with a rewrite that has the same constructor and options.
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using Nccl = c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using Nccl = c10d::nccl2::ProcessGroupNCCL;
#endif

#include "compat/gpus.h"

namespace fsdp::compat {
namespace {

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

// The default stream can't be captured, and asking about it would fail while another is.
bool is_capturing(c10::Stream stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  if (stream != c10::cuda::getDefaultCUDAStream(stream.device_index()).unwrap()) {
    C10_CUDA_CHECK(cudaStreamIsCapturing(c10::cuda::CUDAStream(stream).stream(), &status));
  }
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace

Gpus& gpus() {
  static Gpus cuda{.count = []() -> int { return c10::cuda::device_count(); },
                   .create_nccl = create_nccl,
                   .is_capturing = is_capturing};
  return cuda;
}

}  // namespace fsdp::compat

#include "compat/backends.h"
#include "support/fail.h"

namespace fsdp::compat {

int nccl_device_count() {
  return 0;
}

Backend create_nccl(const GroupSpec& /*spec*/, c10::Device /*device*/) {
  detail::fail("NCCL was asked for, but this LibTorch has none. Build against a CUDA LibTorch.");
}

}  // namespace fsdp::compat

#include "compat/gpus.h"
#include "support/fail.h"

namespace fsdp::compat {

Gpus& gpus() {
  static Gpus none{
      .count = [] { return 0; },
      .create_nccl = [](const GroupSpec& /*spec*/, c10::Device /*device*/) -> Backend {
        detail::fail(
            "NCCL was asked for, but this LibTorch has none. Build against a CUDA LibTorch.");
      },
      .is_capturing = [](c10::Stream /*stream*/) { return false; }};
  return none;
}

}  // namespace fsdp::compat

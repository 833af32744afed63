#include "device/device.h"

#include <c10/util/env.h>

#include <cstdio>
#include <cstdlib>
#include <iostream>

#include "compat/gpus.h"
#include "device/backend.h"
#include "device/checker.h"
#include "device/kernels.h"
#include "device/runtime.h"

namespace fsdp::sim {
namespace {

// It was registered before the library's own, so it runs after the ranks have left.
void fail_on_faults(int status, void* /*argument*/) {
  if (status == 0 && open_groups() > 0) {
    Checker::instance().fault("a group's watchdog is still running at exit");
  }
  if (status == 0 && !take_faults().empty()) {
    std::cout.flush();
    static_cast<void>(std::fflush(nullptr));
    std::_Exit(1);
  }
}

bool install() {
  if (c10::utils::get_env("FSDP_TEST_DEVICE") != "sim") {
    return false;
  }
  register_runtime();
  register_kernels();
  register_accelerator_operators();
  compat::gpus() = {.type = kType,
                    .count = device_count,
                    .create_nccl = [](const compat::GroupSpec& spec,
                                      c10::Device device) { return create_backend(spec, device); },
                    .is_capturing = is_capturing};
  ::on_exit(fail_on_faults, nullptr);
  return true;
}

const bool installed = install();  // NOLINT(*-throwing-static-initialization, cert-err58-cpp)

}  // namespace

bool is_installed() {
  return installed;
}

std::vector<std::string> take_faults() {
  return Checker::instance().take_faults();
}

void forbid_host_waits(bool forbid) {
  Checker::instance().forbid_host_waits(forbid);
}

std::uint64_t take_work_digest() {
  return Checker::instance().take_work_digest();
}

Counters counters() {
  return Checker::instance().counters();
}

}  // namespace fsdp::sim

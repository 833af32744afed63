#include <c10/util/env.h>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "compat/backends.h"

namespace fsdp::compat {

Backend create_gloo(const GroupSpec& spec, bool loopback) {
  using Gloo = c10d::ProcessGroupGloo;
  c10::intrusive_ptr<Gloo::Options> options;
  if (loopback && !c10::utils::has_env("GLOO_SOCKET_IFNAME")) {
    options = Gloo::Options::create(spec.timeout);
    options->devices.push_back(Gloo::createDeviceForHostname("127.0.0.1"));
  } else {
    options = Gloo::Options::create_default(spec.timeout);
  }
  return c10::make_intrusive<Gloo>(spec.store, spec.rank, spec.size, options);
}

}  // namespace fsdp::compat

#include <ATen/ops/empty.h>
#include <c10/util/env.h>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <string_view>

#include "compat/backends.h"

namespace fsdp::compat {

Backend create_gloo(const GroupSpec& spec, const std::string& address) {
  using Gloo = c10d::ProcessGroupGloo;
  c10::intrusive_ptr<Gloo::Options> options;
  if (c10::utils::has_env("GLOO_SOCKET_IFNAME")) {
    options = Gloo::Options::create_default(spec.timeout);
  } else {
    options = Gloo::Options::create(spec.timeout);
    options->devices.push_back(Gloo::createDeviceForHostname(address));
  }
  return c10::make_intrusive<Gloo>(spec.store, spec.rank, spec.size, options);
}

// Gloo's `abort` does nothing, but a receive that times out closes all connections on its
// interface, which the tag picks. One from a peer that has gone already throws before that.
void sever(c10d::Backend& backend) noexcept {
  constexpr int kUnusedTag = 0x66737000;
  auto* const gloo = dynamic_cast<c10d::ProcessGroupGloo*>(&backend);
  const std::size_t interfaces = gloo != nullptr ? gloo->getOptions()->devices.size() : 0;
  for (std::size_t interface = 0; interface < interfaces; ++interface) {
    for (int distance = 1; distance < backend.getSize(); ++distance) {
      try {
        std::vector<at::Tensor> nothing{at::empty({1}, at::kByte)};
        const auto work = backend.recv(nothing, (backend.getRank() + distance) % backend.getSize(),
                                       kUnusedTag + static_cast<int>(interface));
        static_cast<void>(work->wait(std::chrono::milliseconds(1)));
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): as planned.
      }
    }
  }
}

// Gloo's errors have no type that we can name. All begin with their place in its source, except the
// one for the other waits on a group after a timeout.
bool is_lost_peer(const std::exception& error) {
  const auto says = [&](std::string_view words) {
    return std::string_view(error.what()).find(words) != std::string_view::npos;
  };
  return dynamic_cast<const c10::DistError*>(&error) != nullptr || says("gloo/transport/") ||
         says("timeout caused pair closure");
}

}  // namespace fsdp::compat

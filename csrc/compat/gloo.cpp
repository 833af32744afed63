#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/util/env.h>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <sstream>
#include <string_view>

#include "compat/backends.h"
#include "support/neighbours.h"

namespace fsdp::compat {
namespace {

constexpr int kGreetingTag = 0x66736800;

// While all ranks are at hand, and so that the first vote need not ask the store.
void connect_neighbours(c10d::Backend& gloo, int interface) {
  std::vector<c10::intrusive_ptr<c10d::Work>> works;
  for (const int peer : detail::neighbours_of(gloo.getRank(), gloo.getSize())) {
    std::vector<at::Tensor> greeting{at::zeros({1}, at::kByte)};
    works.push_back(peer < gloo.getRank() ? gloo.send(greeting, peer, kGreetingTag + interface)
                                          : gloo.recv(greeting, peer, kGreetingTag + interface));
  }
  for (const auto& work : works) {
    work->wait();
  }
}

}  // namespace

Backend create_gloo(const GroupSpec& spec, const std::string& address) {
  using Gloo = c10d::ProcessGroupGloo;
  const auto options = Gloo::Options::create(spec.timeout);
  std::istringstream names(c10::utils::get_env("GLOO_SOCKET_IFNAME").value_or(""));
  for (std::string name; std::getline(names, name, ',');) {
    options->devices.push_back(Gloo::createDeviceForInterface(name, /*lazyInit=*/true));
  }
  if (options->devices.empty()) {
    options->devices.push_back(Gloo::createDeviceForHostname(address, /*lazyInit=*/true));
  }
  const auto interfaces = static_cast<int>(options->devices.size());
  options->threads = 2 * interfaces;
  Backend gloo = c10::make_intrusive<Gloo>(spec.store, spec.rank, spec.size, options);
  for (int interface = 0; interface < interfaces; ++interface) {
    connect_neighbours(*gloo, interface);
  }
  return gloo;
}

// Gloo's `abort` does nothing, but a receive that times out closes all connections on its
// interface, which the tag picks. One from a peer that has gone already throws before that.
void sever(c10d::Backend& backend) noexcept {
  constexpr int kUnusedTag = 0x66737000;
  auto* const gloo = dynamic_cast<c10d::ProcessGroupGloo*>(&backend);
  const std::size_t interfaces = gloo != nullptr ? gloo->getOptions()->devices.size() : 0;
  for (std::size_t interface = 0; interface < interfaces; ++interface) {
    for (const int peer : detail::neighbours_of(backend.getRank(), backend.getSize())) {
      try {
        std::vector<at::Tensor> nothing{at::empty({1}, at::kByte)};
        const auto work = backend.recv(nothing, peer, kUnusedTag + static_cast<int>(interface));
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

#include "comm/bootstrap/shared_memory.h"

#include <algorithm>
#include <iostream>
#include <mutex>
#include <system_error>

#include "comm/health/address.h"
#include "comm/shm/backend.h"
#include "comm/transport/control.h"
#include "support/fail.h"

namespace fsdp::detail {
namespace {

// Every rank takes the step. Returns the first one's complaint, or nothing.
std::string on_every_rank(ControlChannel& channel, const std::function<void()>& step) {
  std::string own;
  try {
    step();
  } catch (const std::system_error& error) {
    own = fmt::format("on rank {}, {}", channel.rank(), error.what());
  }
  const std::vector<std::string> all = channel.exchange_text(own);
  const auto first = std::ranges::find_if_not(all, &std::string::empty);
  return first == all.end() ? "" : *first;
}

}  // namespace

Backend share_memory(const Backend& gloo, const std::string& choice,
                     std::chrono::milliseconds timeout) {
  ControlChannel channel(gloo);
  if (channel.size() == 1) {
    return gloo;
  }
  const std::vector<std::string> choices = channel.exchange_text(choice);
  const std::vector<std::string> hosts = channel.exchange_text(network_identity());
  std::string obstacle;
  if (std::ranges::count(choices, "gloo") > 0) {
    obstacle = "it is gloo on another rank";
  } else if (std::ranges::count(hosts, hosts.front()) < channel.size()) {
    obstacle = "the ranks are on several hosts";
  }
  const bool was_expected = obstacle.empty();
  std::unique_ptr<shm::Ring> ring;
  if (obstacle.empty()) {
    obstacle = on_every_rank(channel,
                             [&] { ring = std::make_unique<shm::Ring>(channel.rank(), timeout); });
  }
  if (obstacle.empty()) {
    const std::vector<std::string> addresses = channel.exchange_text(ring->address());
    obstacle = on_every_rank(channel, [&] { ring->connect(addresses); });
  }
  if (obstacle.empty()) {
    return shm::make_backend(std::move(ring), gloo);
  }
  if (std::ranges::count(choices, shm::kName) > 0) {
    fail("FSDP_BACKEND is shm, but {}", obstacle);
  }
  if (static std::once_flag once; was_expected && channel.rank() == 0) {
    std::call_once(once, [&] {
      std::cerr << fmt::format(
          "libfsdp: using Gloo, which is slower than shared memory, because {}. FSDP_BACKEND=gloo "
          "silences this notice.\n",
          obstacle);
    });
  }
  return gloo;
}

}  // namespace fsdp::detail

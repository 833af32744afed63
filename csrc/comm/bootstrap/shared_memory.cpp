#include "comm/bootstrap/shared_memory.h"

#include <algorithm>
#include <iostream>
#include <mutex>
#include <system_error>

#include "comm/shm/backend.h"
#include "comm/transport/control.h"
#include "support/fail.h"

namespace fsdp::detail {
namespace {

// Every rank takes the step. Returns the first one's complaint, or nothing.
std::string on_every_rank(ControlChannel& channel, const std::function<void()>& step) {
  Message own;
  try {
    step();
  } catch (const std::system_error& error) {
    own = signed_by(channel.rank(), message_of(error.what()));
  }
  for (const Message& complaint : channel.distinct(own)) {
    if (!complaint.empty()) {
      return fmt::format("on rank {}, {}", complaint[0],
                         text_of({complaint.begin() + 1, complaint.end()}));
    }
  }
  return "";
}

}  // namespace

Backend share_memory(const Backend& gloo, const std::string& choice,
                     std::chrono::milliseconds timeout) {
  ControlChannel channel(gloo);
  if (channel.size() == 1) {
    return gloo;
  }
  const std::vector<Message> choices = channel.distinct(message_of(choice));
  std::vector<int> hosts = hosts_of(channel);
  const int host = hosts[channel.rank()];
  std::string obstacle;
  if (std::ranges::count(choices, message_of("gloo")) > 0) {
    obstacle = "it is gloo on another rank";
  } else if (std::ranges::max(hosts) + 1 == channel.size()) {
    return gloo;  // No two ranks have any memory to share.
  }
  const bool was_expected = obstacle.empty();
  std::unique_ptr<shm::Ring> ring;
  if (obstacle.empty()) {
    const auto place = std::count(hosts.begin(), hosts.begin() + channel.rank(), host);
    obstacle = on_every_rank(channel, [&] { ring = std::make_unique<shm::Ring>(place, timeout); });
  }
  if (obstacle.empty()) {
    std::vector<std::string> addresses;
    for (std::size_t rank = 0; const std::string& each : channel.exchange_text(ring->address())) {
      if (hosts[rank++] == host) {
        addresses.push_back(each);
      }
    }
    obstacle = on_every_rank(channel, [&] { ring->connect(addresses); });
  }
  if (obstacle.empty()) {
    return shm::make_backend(std::move(ring), gloo, std::move(hosts));
  }
  if (std::ranges::count(choices, message_of(shm::kName)) > 0) {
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

#include "support/host.h"

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <atomic>
#include <exception>

namespace fsdp::detail {
namespace {

std::atomic<const Host*>& current_host() {
  static std::atomic<const Host*> current = new Host;  // A static model may outlive a static.
  return current;
}

}  // namespace

Host::Work Host::interruptible(const Work& work, c10d::Backend& /*backend*/) const {
  return work;
}

bool Host::is_failing() const {
  return std::uncaught_exceptions() > 0;
}

const Host& host() {
  return *current_host();
}

void set_host(const Host& host) {
  current_host() = &host;
}

}  // namespace fsdp::detail

#include "comm/transport/communicators.h"

#include <future>
#include <iostream>
#include <utility>

namespace fsdp::detail {

void Communicators::add(compat::Backend group) {
  const std::scoped_lock lock(mutex_);
  open_.push_back(std::move(group));
}

bool Communicators::empty() {
  const std::scoped_lock lock(mutex_);
  return open_.empty();
}

// Without the lock, since only an abort can end a shutdown that waits for a dead peer.
void Communicators::shut_down() {
  std::unique_lock lock(mutex_);
  while (!open_.empty() && !aborted_) {
    const compat::Backend group = open_.back();
    lock.unlock();
    group->shutdown();
    lock.lock();
    open_.pop_back();
  }
}

// Freeing one group's memory waits for the whole device, and so for the kernels of the others. In
// turn, the first abort would never return.
void Communicators::abort() noexcept {
  const std::scoped_lock lock(mutex_);
  if (open_.empty() || aborted_.exchange(true)) {
    return;
  }
  try {
    std::vector<compat::Backend> groups = open_;
    if (compat::Backend programs = programs_ ? programs_() : compat::Backend()) {
      groups.push_back(std::move(programs));
    }
    std::vector<std::future<void>> aborts;
    aborts.reserve(groups.size());
    for (const compat::Backend& group : groups) {
      aborts.push_back(std::async(std::launch::async, [group] { group->abort(); }));
    }
    for (std::future<void>& each : aborts) {
      each.get();
    }
  } catch (const std::exception& error) {
    std::cerr << "libfsdp: NCCL could not be aborted: " << error.what() << '\n';
  }
}

}  // namespace fsdp::detail

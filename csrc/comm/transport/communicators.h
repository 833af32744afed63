#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <utility>
#include <vector>

#include "compat/backends.h"

namespace fsdp::detail {

/// Gives null once the group has been shut down, after which an abort would use freed memory.
using GroupIfOpen = std::function<compat::Backend()>;

/// The NCCL groups of one world. With a dead peer a collective's kernel spins, and whatever waits
/// for the GPU waits with it, until the group is aborted. Any thread may call.
class Communicators {
 public:
  void add(compat::Backend group);

  /// One that only the program uses, and that is not ours to shut down.
  void add_programs(GroupIfOpen group) { programs_ = std::move(group); }

  /// Lets the groups finish their work. Their watchdogs must stop before CUDA unloads.
  void shut_down();

  /// Ends the collectives of all groups at once. Those under way leave half a result.
  void abort() noexcept;
  [[nodiscard]] bool are_aborted() const { return aborted_; }

  [[nodiscard]] bool empty();

 private:
  std::mutex mutex_;
  std::vector<compat::Backend> open_;
  GroupIfOpen programs_;
  std::atomic<bool> aborted_ = false;
};

}  // namespace fsdp::detail

#pragma once

#include <memory>
#include <thread>

namespace fsdp::detail {

/// Which thread may use a world. Its ranks match their calls by order, and two threads would give
/// each rank another. Used under the engine's lock.
class ThreadRule {
 public:
  /// While one lives, its thread passes: it works for the owner, or does what needs no order.
  class Guest {
   public:
    Guest();
    ~Guest();
    Guest(const Guest&) = delete;
    Guest& operator=(const Guest&) = delete;
  };

  /// Throws unless the calling thread is the owner, or may become it. `trains` is set for a
  /// forward with gradients enabled.
  void admit(int rank, bool trains);

  [[nodiscard]] bool is_the_owner() const;
  void make_this_thread_the_owner();

 private:
  std::thread::id owner_;
  std::weak_ptr<void> owner_lives_;
  bool settled_ = false;  // Until then, the owner has only set things up for whoever trains.
};

}  // namespace fsdp::detail

#include "engine/local/thread_rule.h"

#include "compat/autograd.h"
#include "support/fail.h"

namespace fsdp::detail {
namespace {

// Autograd's device threads don't inherit it. They need not, since `admit` lets any backward pass.
thread_local int guests = 0;  // NOLINT(*-avoid-non-const-global-variables)

// A static's destructor may still use a model, after the thread's own objects are gone.
thread_local bool ending = false;  // NOLINT(*-avoid-non-const-global-variables)

std::weak_ptr<void> life_of_this_thread() {
  if (ending) {
    return {};
  }
  thread_local const std::shared_ptr<void> token(&ending, [](bool* flag) { *flag = true; });
  return token;
}

}  // namespace

ThreadRule::Guest::Guest() {
  ++guests;
}

ThreadRule::Guest::~Guest() {
  --guests;
}

// A new thread may have the id of an owner that has ended.
bool ThreadRule::is_the_owner() const {
  return std::this_thread::get_id() == owner_ && !owner_lives_.expired();
}

void ThreadRule::admit(int rank, bool trains) {
  if (!is_the_owner()) {
    if (guests > 0 || compat::graph_task_id() != compat::kNoGraphTask) {
      return;
    }
    if (!owner_lives_.expired() && (settled_ || !trains)) {
      fail_on(rank,
              "a sharded model or its world was used on a second thread. Give other threads a "
              "plain copy, and update it with fsdp::refresh_copy. To hand the training over, call "
              "World::move_to_this_thread on the new thread.");
    }
    make_this_thread_the_owner();
    settled_ = false;
  }
  settled_ |= trains;
}

void ThreadRule::make_this_thread_the_owner() {
  owner_ = std::this_thread::get_id();
  owner_lives_ = life_of_this_thread();
  settled_ = true;
}

}  // namespace fsdp::detail

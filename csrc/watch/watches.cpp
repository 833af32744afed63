#include "watch/watches.h"

#include <pthread.h>

#include <cstdlib>
#include <mutex>
#include <set>

#include "watch/watch.h"

namespace fsdp::detail {
namespace {

struct Running {
  std::mutex mutex;
  std::set<Watch*> watches;
};

Running& running() {
  static auto* const instance = new Running;  // A static model may outlive a static.
  return *instance;
}

}  // namespace

void Watches::add(Watch& watch) {
  static std::once_flag once;
  std::call_once(once, [] {
    ::on_exit(at_exit, nullptr);
    ::pthread_atfork(before_fork, [] { after_fork(false); }, [] { after_fork(true); });
  });
  const std::scoped_lock lock(running().mutex);
  running().watches.insert(&watch);
}

bool Watches::remove(Watch& watch) {
  const std::scoped_lock lock(running().mutex);
  return running().watches.erase(&watch) > 0;
}

void Watches::at_exit(int status, void* /*argument*/) {
  const std::scoped_lock lock(running().mutex);
  for (Watch* const watch : running().watches) {
    watch->note_exit(status);
  }
}

void Watches::before_fork() {
  running().mutex.lock();
  for (Watch* const watch : running().watches) {
    watch->mutex_.lock();
  }
}

void Watches::after_fork(bool in_child) {
  for (Watch* const watch : running().watches) {
    if (in_child) {  // It must not speak for the rank.
      watch->links_->disown();
      watch->board_.disown();
    }
    watch->mutex_.unlock();
  }
  if (in_child) {
    running().watches.clear();
  }
  running().mutex.unlock();
}

}  // namespace fsdp::detail

#include "comm/health/process_events.h"

#include <pthread.h>

#include <cstdlib>
#include <mutex>
#include <set>

namespace fsdp::detail {
namespace {

struct Listeners {
  std::mutex mutex;
  std::set<ProcessListener*> all;
};

Listeners& listeners() {
  static auto* const instance = new Listeners;  // A static model may outlive a static.
  return *instance;
}

void tell_of_exit(int status, void* /*argument*/) {
  const std::scoped_lock lock(listeners().mutex);
  for (ProcessListener* const listener : listeners().all) {
    listener->note_exit(status);
  }
}

void tell_before_fork() {
  listeners().mutex.lock();
  for (ProcessListener* const listener : listeners().all) {
    listener->before_fork();
  }
}

void tell_after_fork(bool in_child) {
  for (ProcessListener* const listener : listeners().all) {
    listener->after_fork(in_child);
  }
  if (in_child) {
    listeners().all.clear();
  }
  listeners().mutex.unlock();
}

}  // namespace

void add_process_listener(ProcessListener& listener) {
  static std::once_flag once;
  std::call_once(once, [] {
    ::on_exit(tell_of_exit, nullptr);
    ::pthread_atfork(
        tell_before_fork, [] { tell_after_fork(false); }, [] { tell_after_fork(true); });
  });
  const std::scoped_lock lock(listeners().mutex);
  listeners().all.insert(&listener);
}

bool remove_process_listener(ProcessListener& listener) {
  const std::scoped_lock lock(listeners().mutex);
  return listeners().all.erase(&listener) > 0;
}

}  // namespace fsdp::detail

#include "engine/backward/strays.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include "compat/dispatch.h"
#include "param/managed.h"
#include "support/interpreter.h"

namespace fsdp::detail {
namespace {

struct Strays {
  InterpreterMutex mutex;
  std::vector<Stray> all;
  std::atomic<bool> exist = false;
};

Strays& strays() {
  static auto* const instance = new Strays;  // A static model may outlive a static.
  return *instance;
}

}  // namespace

void watch_strays(const std::shared_ptr<Engine>& engine, const std::vector<at::Tensor>& leaves) {
  const std::scoped_lock lock(strays().mutex);
  std::erase_if(strays().all, [&](const Stray& stray) {
    const at::Tensor leaf = stray.leaf.lock();
    const bool ends = stray.engine.expired() || stray.engine.lock() == engine;
    if (ends && leaf.defined() && find_by_storage(leaf) == nullptr) {
      compat::remove_key(leaf);
    }
    return ends;
  });
  for (const at::Tensor& leaf : leaves) {
    if (!compat::is_keyed(leaf) && leaf.has_storage() && !is_ignored(leaf) &&
        leaf.grad().defined()) {
      compat::add_key(leaf);
      strays().all.push_back({.leaf = WeakTensor(leaf), .engine = engine});
    }
  }
  strays().exist = !strays().all.empty();
}

bool are_strays_watched() {
  return strays().exist;
}

void for_each_stray(c10::function_ref<void(Stray&)> visit) {
  const std::scoped_lock lock(strays().mutex);
  std::ranges::for_each(strays().all, visit);
}

}  // namespace fsdp::detail

#include "runtime/strays.h"

#include <fsdp/local_scope.h>

#include <algorithm>
#include <atomic>
#include <mutex>

#include "compat/aliasing.h"
#include "runtime/meeting.h"
#include "support/fail.h"

namespace fsdp::detail {
namespace {

struct Stray {
  WeakTensor leaf;
  std::weak_ptr<Engine> engine;
  bool is_updated = false;
  bool follows_shards = false;  // They have been written since its backward.
  bool is_compared = false;
};

struct Strays {
  HostMutex mutex;
  std::vector<Stray> all;
  std::atomic<bool> exist = false;
};

Strays& strays() {
  static auto* const instance = new Strays;  // A static model may outlive a static.
  return *instance;
}

// The program may have averaged its gradient by hand.
void compare(Engine& engine, const at::Tensor& leaf, const at::Tensor& telling) {
  const Meeting meeting(engine, "updating a trainable parameter that is in no unit",
                        {static_cast<std::int64_t>(digest_of(telling.to_dense()))});
  if (std::ranges::count(meeting.payloads(), meeting.payloads().front()) < engine.size()) {
    fail_on(engine.rank(),
            "a trainable parameter of shape {} is in no unit, so each rank would train it on its "
            "own batches. Call fully_shard on the root module, and again whenever that has gained "
            "parameters. If it is meant to be each rank's own, name it in ignored_params, or "
            "update it in an "
            "fsdp::LocalScope.",
            c10::str(leaf.sizes()));
  }
}

// `note` says whether the stray itself is about to be written.
void note_and_compare(c10::function_ref<bool(Stray&, const at::Tensor&)> note) {
  std::vector<std::tuple<std::shared_ptr<Engine>, at::Tensor, at::Tensor>> due;
  {
    const std::scoped_lock lock(strays().mutex);
    for (Stray& stray : strays().all) {
      const at::Tensor leaf = stray.leaf.lock();
      const bool is_next = leaf.defined() && note(stray, leaf);
      if (leaf.defined() && stray.is_updated && stray.follows_shards &&
          !std::exchange(stray.is_compared, true)) {
        due.emplace_back(stray.engine.lock(), leaf,
                         is_next && leaf.grad().defined() ? leaf.grad() : leaf);
      }
    }
  }
  for (const auto& [engine, leaf, telling] : due) {
    if (engine && find_by_storage(leaf) == nullptr) {
      compare(*engine, leaf, telling);
    }
  }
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

void note_stray_writes(const TrappedCall& call) {
  for (const Operand& operand : call.operands()) {
    if (!strays().exist || !operand.written || LocalScope::is_active()) {
      continue;
    }
    if (operand.has_role(Role::Shard)) {
      note_shard_write(*operand.managed->engine);
    } else if (operand.managed == nullptr && !call.traits().overwrites) {
      note_and_compare([&](Stray& stray, const at::Tensor& leaf) {
        const bool is_it = compat::share_storage(leaf, operand.tensor);
        stray.is_updated |= is_it;
        return is_it;
      });
    }
  }
}

void note_shard_write(Engine& engine) {
  if (strays().exist) {
    note_and_compare([&](Stray& stray, const at::Tensor& /*leaf*/) {
      stray.follows_shards |= stray.engine.lock().get() == &engine;
      return false;
    });
  }
}

}  // namespace fsdp::detail

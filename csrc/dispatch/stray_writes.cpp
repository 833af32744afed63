#include "dispatch/stray_writes.h"

#include <fsdp/local_scope.h>

#include <algorithm>

#include "compat/aliasing.h"
#include "engine/backward/strays.h"
#include "engine/meeting.h"
#include "support/fail.h"

namespace fsdp::detail {
namespace {

struct Comparison {
  std::vector<std::int64_t> shape;
  std::int64_t digest;
  std::shared_ptr<Engine> engine;
};

// The program may have averaged its gradient by hand.
void compare(const Comparison& comparison) {
  Engine& engine = *comparison.engine;
  const Meeting meeting(engine, "updating a trainable parameter that is in no unit",
                        {comparison.digest});
  if (!meeting.payloads().are_alike()) {
    fail_on(engine.rank(),
            "a trainable parameter of shape {} is in no unit, so each rank would train it on its "
            "own batches. Call fully_shard on the root module, and again whenever that has gained "
            "parameters. If it is meant to be each rank's own, name it in ignored_params, or "
            "update it in an "
            "fsdp::LocalScope.",
            c10::str(at::IntArrayRef(comparison.shape)));
  }
}

// `note` says whether the stray itself is about to be written.
void note_and_compare(c10::function_ref<bool(Stray&, const at::Tensor&)> note) {
  std::vector<std::tuple<std::shared_ptr<Engine>, at::Tensor, at::Tensor>> due;
  for_each_stray([&](Stray& stray) {
    const at::Tensor leaf = stray.leaf.lock();
    const bool is_next = leaf.defined() && note(stray, leaf);
    if (leaf.defined() && stray.is_updated && stray.follows_shards &&
        !std::exchange(stray.is_compared, true)) {
      due.emplace_back(stray.engine.lock(), leaf,
                       is_next && leaf.grad().defined() ? leaf.grad() : leaf);
    }
  });
  std::vector<Comparison> comparisons;
  for (const auto& [engine, leaf, telling] : due) {
    if (engine && find_by_storage(leaf) == nullptr) {
      comparisons.push_back({.shape = leaf.sizes().vec(),
                             .digest = static_cast<std::int64_t>(digest_of(telling.to_dense())),
                             .engine = engine});
    }
  }
  // Each rank has found its strays in an order of its own.
  std::ranges::sort(comparisons, {},
                    [](const Comparison& each) { return std::tie(each.shape, each.digest); });
  std::ranges::for_each(comparisons, compare);
}

}  // namespace

void note_stray_writes(const TrappedCall& call) {
  for (const Operand& operand : call.operands()) {
    if (!are_strays_watched() || !operand.written || LocalScope::is_active()) {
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
  if (are_strays_watched()) {
    note_and_compare([&](Stray& stray, const at::Tensor& /*leaf*/) {
      stray.follows_shards |= stray.engine.lock().get() == &engine;
      return false;
    });
  }
}

}  // namespace fsdp::detail

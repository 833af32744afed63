#pragma once

// One backward of the sharded model, from its first gradient to the `.grad`s of the shards:
//
// 1. Autograd gives `take_gradient` the whole gradient of each parameter, for this rank's batch.
// 2. When a unit has all of its own, the ranks agree to reduce it, and the `Reducer` starts to.
// 3. At the end, `finish` waits for the reductions, and the ranks tell one another which parameters
//    got a gradient. Those get a `.grad`, and then their hooks run.
//
// In a `StepInBackward` scope the ranks tell one another that with each reduction. A unit that all
// are done with gets its `.grad`s when its reduction ends, and then its hooks and its step run.

#include <atomic>
#include <cstddef>
#include <memory>
#include <optional>

#include "engine/agreement/agreement.h"
#include "engine/backward/graph_log.h"

namespace fsdp::detail {

/// Throws if this backward has stepped the parameter, or is about to.
void refuse_if_final(const Unit& unit, std::size_t index);

class BackwardPass {
 public:
  /// How the program's calls enter the engine. Autograd tells nobody when backward throws, so
  /// beyond a `Context::Lock`, this cleans up after one that has.
  class Entry {
   public:
    explicit Entry(BackwardPass& backward, bool trains = false)
        : lock_(*backward.context_, trains) {
      backward.recover_if_failed();
    }

   private:
    Context::Lock lock_;
  };

  BackwardPass(Context& context, UnitRegistry& units, Agreement& agreement);

  // These take the engine's lock.

  /// After an operator on a handle that autograd has recorded.
  void note_recorded_use(const Managed& handle);

  /// In a backward that may bring this rank no gradient, where another rank's does.
  void begin();

  /// From the gradient hook.
  void take_gradient(Unit& unit, std::size_t index, const at::Tensor& gradient);

  /// The program zeroes a `.grad` whose sum is not all reduced.
  void forget_unreduced(const Unit& unit, std::size_t index);

  /// Changes what this rank alone needs to know. Ranks that differ in it are told at the end of
  /// backward.
  void set_sync(Unit& unit, bool ReduceSettings::* setting, bool value);

  /// Takes shards that have their gradients, and updates them. It is null outside a scope.
  using Step = std::function<void(const Tensors& shards)>;
  void set_step(Step step);
  void clear_step() noexcept { step_ = nullptr; }
  /// For a write during a step or a hook.
  void require_own_step(const Managed& shard) const;

  /// For what `finish` has returned. Hooks are the program's code, so they run outside the lock.
  void run_hooks(const Reducer::Hooked& hooked);

  /// What an operator on a parameter asks of the scheduler, on the calling thread.
  [[nodiscard]] Need kind_of_use() const;

  // These are used under it. A rank at the end of `fsdp::join` calls the last three by itself, to
  // follow the others' backward without a graph of its own.

  [[nodiscard]] bool is_under_way() const { return token_.has_value(); }
  void start(bool has_batch);
  Reducer::Hooked finish();
  /// All ranks meet, and throw away what the backward has left.
  void recover();

 private:
  void start_once();
  Reducer::Hooked finish_own(const std::shared_ptr<int>& token);
  void add_gradient(Unit& unit, std::size_t index, const at::Tensor& gradient);
  // These run the program's code, and so outside the lock.
  void step_finished_units();
  void step_other_units();
  void step(Tensors shards);
  void deliver(const HookedGradient& hooked);
  void check_skipped_backwards(const GraphLog::Discarded& discarded);
  void recover_if_failed();
  void discard();

  Context* context_;
  UnitRegistry* units_;
  Agreement* agreement_;
  GraphLog graphs_;
  Step step_;
  // Autograd's end-of-backward callback owns the token, so that expires when backward throws.
  std::optional<std::weak_ptr<int>> token_;
  std::atomic<int> finished_task_ = -1;  // Autograd's number for the last pass.
};

}  // namespace fsdp::detail

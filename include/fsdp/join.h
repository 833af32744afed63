#pragma once

#include <fsdp/world.h>

#include <cstdint>
#include <functional>
#include <utility>

namespace fsdp {

/// What the sum of the ranks' gradients is divided by once some ranks have run out of batches. A
/// factor from `ShardedModule::set_gradient_divide_factor` overrides either choice.
enum class JoinDivisor : std::uint8_t {
  /// The number of ranks that run this backward, which gives the mean over their batches.
  ActiveRanks,

  /// The size of the world, as if the finished ranks had gradients of zero.
  AllRanks,
};

/// Options for `Join`.
struct JoinOptions {
  /// How gradients are averaged once some ranks have finished.
  JoinDivisor divisor = JoinDivisor::ActiveRanks;

  /// The world whose ranks enter the scope.
  World world = init();
};

/// A guard for a loop in which ranks may run different numbers of steps. Every rank must create it.
/// A rank that finishes early waits in the destructor, where it takes part in the other ranks'
/// all-gathers and backward passes, and follows their `zero_grad` and `no_sync`. The destructor
/// skips this if an exception is in flight.
///
/// When the others update the weights, or make any other libfsdp call that needs every rank, the
/// waiting rank runs `step`. So `step` must do everything that the loop does from there to its next
/// forward: clipping, the optimizer's step, the learning-rate schedule and saving. The destructor
/// throws whatever `step` throws.
///
/// The loop may call `collectives::all_reduce` and `mean_over_ranks` outside `step`. The result
/// then covers only the ranks that are still in the loop.
class Join {
 public:
  /// Enters the scope. A loop that only evaluates needs no `step`.
  explicit Join(std::function<void()> step = {}, const JoinOptions& options = {});
  ~Join() noexcept(false);
  Join(const Join&) = delete;
  Join& operator=(const Join&) = delete;

 private:
  std::function<void()> step_;
  World world_;
  int exceptions_;
};

/// Returns a `Join` guard. Keep it in a local variable for the length of the loop.
[[nodiscard]] inline Join join(std::function<void()> step = {}, const JoinOptions& options = {}) {
  return Join(std::move(step), options);
}

}  // namespace fsdp

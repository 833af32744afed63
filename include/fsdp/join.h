#pragma once

#include <fsdp/world.h>

#include <cstdint>
#include <functional>
#include <utility>

namespace fsdp {

/// What the sum of the ranks' gradients is divided by, once some have run out of batches. A unit's
/// own `set_gradient_divide_factor` stands under both.
enum class JoinDivisor : std::uint8_t {
  ActiveRanks,  ///< Those that run this backward, which gives the mean over their batches.
  AllRanks,     ///< The world's size, as if the others had gradients of zero.
};

struct JoinOptions {
  JoinDivisor divisor = JoinDivisor::ActiveRanks;
  World world = init();
};

/// A scope in which ranks may run different numbers of steps. Every rank enters it. At its end a
/// rank serves the others until they get there too, unless an exception is on its way.
///
/// Meanwhile it takes part in their backwards, and follows their `zero_grad` and `no_sync`. When
/// they update the weights, or make any other call of libfsdp's that needs every rank, it runs
/// `step`. So that must do all that the loop does from there to its next forward: clipping, the
/// optimizer's step, the learning rate, saving. A loop that only evaluates needs none.
///
/// The loop may call `collectives::all_reduce` and `mean_over_ranks` anywhere outside `step`. The
/// result is then that of the ranks which are still in the loop.
class Join {
 public:
  explicit Join(std::function<void()> step = {}, const JoinOptions& options = {});
  ~Join() noexcept(false);
  Join(const Join&) = delete;
  Join& operator=(const Join&) = delete;

 private:
  std::function<void()> step_;
  World world_;
  int exceptions_;
};

[[nodiscard]] inline Join join(std::function<void()> step = {}, const JoinOptions& options = {}) {
  return Join(std::move(step), options);
}

}  // namespace fsdp

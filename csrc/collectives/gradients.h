#pragma once

// One unit's gradients, on their way from the handles to the shards' `.grad`.
//
// Each gradient is divided and copied into the unit's reduce-scatter *input*, a buffer in the
// reduced form. Until the reduction it is *held* as it came, so that the input takes no memory
// while backward is still at the activations' peak. A reduction sums the inputs of all ranks. Its
// result is *staged* until the end of backward, when the ranks learn which parameters got a
// gradient anywhere: the others must keep an undefined `.grad`.
//
// The input has room only for the parameters that the ranks have *selected*, because they train on
// some rank. The gradient of one that was unfrozen since then waits until a vote selects it.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "collectives/packed_gradients.h"
#include "memory/memory.h"
#include "param/unit.h"

namespace fsdp::detail {

/// Those of a unit's segments, or pieces of them, that can have a gradient.
Tensors differentiable(Tensors segments);

/// The lists may be empty.
void add_pieces(const Tensors& totals, const Tensors& terms);

/// The reduced gradient of one backward, for a parameter whose hooks must see it before `.grad`
/// does. All ranks have one if any has a hook, so that one which only logs can be served.
struct HookedGradient {
  at::Tensor shard;
  at::Tensor gradient;  ///< Undefined under `no_sync`.
  std::int64_t pass = 0;
};

/// Used under the engine's lock.
class UnitGradients {
 public:
  /// Makes a shard's gradient over the buffer, at a byte offset.
  using MakeGradient =
      std::function<at::Tensor(std::size_t index, const std::shared_ptr<Buffer>&, std::int64_t)>;

  UnitGradients(Unit& unit, Memory& memory, Recycler& recycler, MakeGradient make_gradient);

  [[nodiscard]] Unit& unit() const { return *unit_; }

  /// All ranks select alike, after the same vote. An empty list selects all.
  void select(std::vector<bool> trains);
  /// Whether this rank trains a parameter that is not selected, or even has its gradient.
  [[nodiscard]] bool needs_more() const;
  [[nodiscard]] bool has_unselected_gradient() const;
  /// Null if the input is in the unit's reduced form.
  [[nodiscard]] const std::shared_ptr<const PackedGradients>& packed() const { return packed_; }

  /// Returns true if the gradient is the last that the current graph task brings the unit.
  bool take(std::size_t index, const at::Tensor& gradient, double divisor);

  /// Hands over the input, with zeros for the gradients that this rank lacks. Outside its own
  /// backward a rank hands over only zeros, since `zero_grad` may yet clear what it has.
  /// If there is no input yet and `room` is given, that becomes it.
  Lease close_input(bool in_backward, Lease room);
  [[nodiscard]] bool has_input() const;
  /// Whether the last graph task to bring the unit a gradient has brought all of its own.
  [[nodiscard]] bool is_complete() const;

  /// If the whole unit trains and has no gradient yet, a reduction can write straight into the flat
  /// shard that becomes the `.grad`s. Stages and returns that, or else null.
  std::shared_ptr<Buffer> stage_flat();

  /// Adds a result, given this rank's rows of each parameter that it has. Inside a backward it goes
  /// straight to an existing `.grad`. Outside, it may be another rank's, from a pass that will
  /// never end.
  void accumulate(const std::function<at::Tensor(std::size_t index)>& result_of, bool in_backward);

  // *Partial* sums have been reduce-scattered, and wait for the all-reduce between a mesh's copies.
  /// The flat shard in the reduced form to add them to.
  const Buffer& partial();
  [[nodiscard]] bool has_partial() const { return partial_before_ || partial_now_; }
  std::vector<Lease> take_partials();

  /// Whether the parameter got a gradient on this rank in this pass, or one earlier is unreduced.
  [[nodiscard]] bool has_gradient(std::size_t index) const;

  /// Undefined unless the parameter trains.
  [[nodiscard]] at::Tensor shard_if_trained(std::size_t index) const;

  // At the end of backward, on every rank, for a parameter that has a gradient on any.
  void note_arrival(std::size_t index) { (*unit_)[index].has_had_gradient = true; }
  void publish(std::size_t index, bool is_hooked, std::vector<HookedGradient>& hooked);
  /// After publishing the gradients, which under `StepInBackward` comes before the pass ends.
  void forget_arrivals();
  void end_pass();

  /// After a backward that threw.
  void abandon_pass();

  /// For a unit that this rank has dropped, or that is laid out again.
  void free();

  /// Resets each `.grad` that a step in backward has left, and follows `zero_grad`. Throws if a
  /// backward that threw took unreduced sums with it, or if the program has assigned a `.grad` that
  /// a backward could not add to.
  void begin_pass();

  /// Forgets the unreduced sums of parameters whose `.grad` the program has reset or replaced.
  void follow_zero_grad();
  void forget_unreduced(std::size_t index);

  /// Does what `zero_grad` does to one parameter.
  void clear(std::size_t index, bool set_to_none);

 private:
  struct Slot {
    bool in_input = false;
    bool arrived = false;
    bool lost = false;        // An unreduced sum went with a backward that threw.
    bool was_hooked = false;  // On any rank, in the last pass.
    Lease held{};
    at::Tensor staged{};
    at::Tensor unselected{};  // Whole, and divided already.
  };

  [[nodiscard]] const Form& input_form() const {
    return packed_ ? packed_->input : unit_->reduced();
  }
  [[nodiscard]] bool is_selected(std::size_t index) const;
  void open_input();
  bool hold(std::size_t index, const at::Tensor& gradient);
  bool copy_directly(std::size_t index, const at::Tensor& gradient);
  void add_to_input(std::size_t index, const at::Tensor& gradient, double scale);
  void count_awaited();
  at::Tensor new_gradient(std::size_t index);
  at::Tensor& grad_of(const at::Tensor& shard, std::size_t index);

  Unit* unit_;
  Memory* memory_;
  Recycler* recycler_;
  MakeGradient make_gradient_;
  std::vector<Slot> slots_;
  std::optional<std::vector<bool>> selection_;
  std::shared_ptr<const PackedGradients> packed_;
  Lease input_;
  // From earlier passes, which `zero_grad` clears, and from peers that may be past theirs.
  Lease partial_before_;
  Lease partial_now_;
  std::shared_ptr<Buffer> flat_;  // With a pool: reused when no `.grad` holds it any more.
  double scale_ = 1;              // For this pass's gradients.
  std::int64_t passes_ = 0;
  int graph_task_ = -1;
  std::int64_t awaited_ = 0;  // From that task.
};

}  // namespace fsdp::detail

#pragma once

// Takes each handle's gradient to its shard's `.grad`.
//
// A gradient is copied, and divided, into its unit's *inbox*, a pooled buffer in the full layout.
// The scheduler's reduction sums the inboxes of all ranks. The result is *staged* until the end of
// backward, when the ranks learn which parameters got a gradient anywhere: the others must keep an
// undefined `.grad`.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "comm/control.h"
#include "comm/transport.h"
#include "runtime/memory.h"
#include "runtime/unit.h"

namespace fsdp::detail {

/// Used under the engine's lock.
class Reducer {
 public:
  /// Makes a shard's gradient over the buffer, at a byte offset.
  using MakeGradient = std::function<at::Tensor(const Unit&, std::size_t index,
                                                const std::shared_ptr<Buffer>&, std::int64_t)>;

  Reducer(Transport& transport, Memory& memory, MakeGradient make_gradient)
      : transport_(&transport), memory_(&memory), make_gradient_(std::move(make_gradient)) {}

  void add(const Unit& unit) { state_of(unit); }

  /// Takes the leaf's gradient. Returns true if it is the last that this graph task brings the
  /// unit.
  bool take(const Unit& unit, std::size_t index, const at::Tensor& leaf);

  /// The scheduler's action. It sends zeros for the gradients that this rank lacks.
  void reduce(const Unit& unit);

  /// The units with an inbox that is not reduced yet, last first.
  [[nodiscard]] std::vector<UnitId> unreduced() const;

  /// Which parameters got a gradient on this rank.
  [[nodiscard]] Message arrivals() const;

  /// Ends a backward pass, given every rank's arrivals.
  void publish(const std::vector<Message>& arrivals);

  /// Throws away all that has not reached a `.grad`.
  void discard();

  /// While set, results are added straight to an existing `.grad`, which saves staging them.
  /// Otherwise they may be another rank's, from a pass that will never end.
  void set_in_backward(bool in_backward) { in_backward_ = in_backward; }

  void forget(const Unit& unit);

  [[nodiscard]] std::int64_t count() const { return count_; }

 private:
  struct State {
    const Unit* unit = nullptr;
    Lease inbox;
    std::vector<bool> in_inbox;
    std::vector<bool> arrived;  // In this pass.
    int graph_task = -1;
    std::int64_t awaited = 0;  // From that task.
    Tensors staged;
    std::shared_ptr<Buffer> flat;  // Behind the shards' gradients; reused when nobody holds it.
  };

  struct Flight {
    State* state = nullptr;
    bool in_place = false;
    Lease inbox;
    Lease scratch;
    Pending pending;
  };

  State& state_of(const Unit& unit);
  void open_inbox(State& state);
  bool stage_flat(State& state);
  void land();
  void accumulate(State& state, const Buffer& inbox);
  void publish(State& state, std::size_t index);

  Transport* transport_;
  Memory* memory_;
  MakeGradient make_gradient_;
  std::map<UnitId, State> states_;
  std::optional<Flight> flight_;  // One at a time bounds the memory; it overlaps the next unit.
  bool in_backward_ = false;
  std::int64_t count_ = 0;
};

}  // namespace fsdp::detail

#pragma once

// This rank's state inside `fsdp::join`. A rank that has come to the end of the scope has *joined*,
// and the others are still *active*. Before each of their meetings all exchange a `JoinStatus`,
// from which a rank that has joined copies their `zero_grad` and `no_sync`, and by which its writes
// are checked. The *lead* is the first active rank, or at the end, the first that was active to the
// last.

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "engine/agreement/join_status.h"
#include "engine/local/unit_registry.h"
#include "param/managed.h"

namespace fsdp::detail {

/// Used under the engine's lock.
class JoinScope {
 public:
  JoinScope(Context& context, UnitRegistry& units)
      : context_(&context), units_(&units), channel_(context.channel()) {}

  void open(bool divides_by_active) {
    state_ = {.is_open = true, .divides_by_active = divides_by_active};
  }
  void close() { state_ = {}; }
  [[nodiscard]] bool is_open() const { return state_.is_open; }

  /// With the number of ranks that have a batch.
  void start_backward(int active);
  void finish_backward();
  [[nodiscard]] double divisor_of(const Unit& unit) const;

  /// Whether no weight has been written since the last backward or callback.
  [[nodiscard]] bool is_step_due() const { return state_.is_step_due; }
  void note_step() { state_.is_step_due = false; }
  /// Before a write to a sharded tensor, with the digest of its new `History`.
  void note_write(const Managed& managed, bool zeroes, std::uint64_t history);

  /// This rank has joined. Its loop has taken the step for its own last backward.
  void note_joined() { state_.is_callback_due = false; }
  /// The active ranks have come to a meeting without it.
  void start_following() { state_.follows = true; }
  /// Whether it has followed a backward, and not run its callback since.
  [[nodiscard]] bool is_callback_due() const { return state_.is_callback_due; }
  void start_callback(const JoinStatus& lead);
  /// The all-reduce that has started the callback, once.
  std::optional<JoinStatus> take_unanswered() { return std::exchange(state_.unanswered, {}); }

  struct Exchange {
    JoinStatus lead;
    std::optional<std::string> error{};  ///< How a rank that has joined has fallen behind.
  };

  /// All ranks call it with their meeting, when that needs the ranks that have joined.
  Exchange exchange_status(MeetingKind kind, const std::string& purpose, const Message& payload);

 private:
  struct State {
    bool is_open = false;
    bool divides_by_active = false;
    int active = 0;  // In the backward under way.
    bool follows = false;
    bool is_step_due = true;
    bool is_callback_due = false;
    std::optional<JoinStatus> unanswered{};
    std::uint64_t writes = 0;
    std::set<ParameterId> zeroed{};
  };

  [[nodiscard]] std::vector<Unit*> live_units() const;
  [[nodiscard]] GradientState state_of(const Unit& unit, std::size_t index) const;
  [[nodiscard]] JoinStatus own_status(MeetingKind kind) const;
  [[nodiscard]] std::optional<std::string> lag_of(const JoinStatus& other,
                                                  const JoinStatus& lead) const;
  void follow(const JoinStatus& lead);

  Context* context_;
  UnitRegistry* units_;
  ControlChannel channel_;
  State state_;
};

}  // namespace fsdp::detail

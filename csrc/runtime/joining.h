#pragma once

// The engine's side of `fsdp::join`.
//
// A rank that has *joined* waits at a meeting that disagrees with none. Whenever the *active* ranks
// come to another, it is *summoned*: the ranks exchange briefings, it copies the active ranks'
// `zero_grad` and `no_sync`, and then it comes to their meeting, by an empty backward or by its
// callback. Inside the scope the start of a backward and the first write after it are meetings too,
// so that it misses neither.
//
// An all-reduce is the callback's if that is due, after a backward, and begins with the same call.
// Any other it answers by itself, with a value that changes nothing.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "comm/control.h"
#include "runtime/briefing.h"
#include "runtime/unit.h"

namespace fsdp::detail {

class Engine;
struct Managed;

class Joining {
 public:
  Joining(Engine& engine, ControlChannel channel)
      : engine_(&engine), channel_(std::move(channel)) {}

  // These take the engine's lock.
  void open(bool divides_by_active);
  /// Serves the others until all have joined. `step` may be empty.
  void serve(const std::function<void()>& step);
  void close() noexcept;
  /// Before an operator gives a sharded tensor that history.
  void note_write(const Managed& managed, bool zeroes, std::uint64_t history);

  // The engine calls these under it.
  [[nodiscard]] bool is_open() const { return scope_.has_value(); }
  void start_backward(bool active);
  void finish_backward();
  [[nodiscard]] double divisor_of(const Unit& unit) const;

  /// Before each meeting. In the callback it first answers the all-reduces that the callback lacks.
  void catch_up(const std::string& purpose);

  /// All ranks call it after a summons, with their meeting. Returns the active ranks' briefing.
  Briefing confer(Summons own, const std::string& purpose = {}, const Message& payload = {});

 private:
  struct Scope {
    bool divides_by_active = false;
    int active = 0;  // In the backward under way.
    bool follows = false;
    bool step_is_due = true;
    bool callback_is_due = false;
    std::optional<Briefing> unanswered{};  // An all-reduce that has started the callback.
    std::uint64_t writes = 0;
    std::set<std::pair<UnitId, std::size_t>> zeroed{};
  };

  // Takes a joined rank through one summons. What it returns is left to do outside the lock.
  std::function<void()> answer(const std::function<void()>& step);

  std::optional<Briefing> take_unanswered();
  void answer_reduction(const Briefing& lead);

  [[nodiscard]] std::vector<Unit*> units() const;
  [[nodiscard]] GradientState state_of(const Unit& unit, std::size_t index) const;
  [[nodiscard]] Briefing brief(Summons summons) const;
  [[nodiscard]] std::optional<std::string> lag_of(const Briefing& other,
                                                  const Briefing& lead) const;
  void follow(const Briefing& lead);

  Engine* engine_;
  ControlChannel channel_;
  std::optional<Scope> scope_;
};

}  // namespace fsdp::detail

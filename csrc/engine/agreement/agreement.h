#pragma once

// Keeps the ranks in step. Collectives match by their order, so a rank issues only those that all
// have agreed on: the gathers and reductions of the scheduler's route, and whatever follows a
// *meeting*, which is a vote that every rank has come to for the same purpose. Ranks that disagree
// all throw the same error, and can then start again.

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include <atomic>
#include <utility>
#include "engine/agreement/coordinator.h"
#include "engine/agreement/join_scope.h"

namespace fsdp::detail {

/// Used under the engine's lock.
class Agreement {
 public:
  /// What the backward pass, which is built on this class, must hear of.
  struct Listener {
    std::function<void()> met;      ///< All ranks are at the same point of the program.
    std::function<void()> failing;  ///< All are about to throw.
  };

  Agreement(Context& context, UnitRegistry& units);
  void listen(Listener listener) { listener_ = std::move(listener); }

  [[nodiscard]] ShardWrites& writes() { return writes_; }
  [[nodiscard]] RowExchange& rows() { return rows_; }
  [[nodiscard]] Coordinator& coordinator() { return coordinator_; }
  [[nodiscard]] JoinScope& join() { return join_; }
  /// Any thread may ask.
  [[nodiscard]] std::int64_t meetings() const { return meetings_; }

  /// Returns once the ranks have issued the gather or the reduction that this one needs.
  void require(const Unit& unit, Need need);

  /// See `Coordinator::meet` for the purpose's form.
  Payloads meet(const std::string& purpose, const Message& payload = {},
                MeetingKind kind = MeetingKind::Other);

  /// A meeting that this rank can do without. Returns whether all ranks have come to it.
  bool propose(const std::string& purpose, const Message& request = {});

  /// For a rank at the end of `fsdp::join`: serves the active ranks until they come to a meeting,
  /// or have joined too. Returns the lead's status.
  JoinStatus wait_for_active_ranks();
  /// For the same: takes part in the lead's all-reduce with a value that changes nothing.
  void answer_all_reduce(const JoinStatus& lead);

  enum class Occasion : std::uint8_t { Write, EndOfBackward, Reset };
  /// Frees the gathered copies. All ranks call it straight after the same meeting.
  void release_copies(Occasion occasion);

  /// Throws if a kernel has written to a gathered copy. See `Gatherer::take_lost_write`.
  void check_raw_writes(bool waits);

  /// While this rank steps a unit in backward, the others may be anywhere in theirs. So it can't
  /// ask anything of them.
  void set_stepping(bool is_stepping) { is_stepping_ = is_stepping; }
  [[nodiscard]] bool is_stepping() const { return is_stepping_; }

  /// Every rank throws the error, with no backward under way and nothing gathered.
  [[noreturn]] void fail_together(const std::string& error);

 private:
  Coordinator::Outcome attend(const std::string& purpose, const Message& payload, MeetingKind kind);
  JoinStatus exchange_join_status(MeetingKind kind, const std::string& purpose = {},
                                  const Message& payload = {});
  void answer_all_reduces_before(const std::string& purpose);
  void refuse_while_stepping(std::string_view what) const;
  [[nodiscard]] std::string with_advice(const Disagreement& disagreement) const;

  Context* context_;
  UnitRegistry* units_;
  ShardWrites writes_;
  RowExchange rows_;
  Coordinator coordinator_;
  JoinScope join_;
  Listener listener_;
  std::atomic<std::int64_t> meetings_ = 0;
  std::atomic<bool> is_stepping_ = false;
};

}  // namespace fsdp::detail

#pragma once

// Runs the scheduler on real ranks. A *vote* is one small exchange between all ranks on a CPU
// group, in which each says what it needs next. The scheduler turns that into actions, the same on
// every rank, and the registry of units performs them.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/agreement/disagreement.h"
#include "engine/agreement/meeting_kind.h"
#include "engine/agreement/payloads.h"
#include "engine/agreement/row_exchange.h"
#include "engine/agreement/shard_writes.h"
#include "engine/agreement/vote_replay.h"
#include "engine/local/unit_registry.h"
#include "schedule/scheduler.h"

namespace fsdp::detail {

/// Used under the engine's lock.
class Coordinator {
 public:
  /// How a meeting has ended. One of these is set.
  struct Outcome {
    Payloads payloads{};
    std::optional<Disagreement> disagreement{};
    bool needs_joined_ranks = false;  ///< They are at the end of `fsdp::join`, and must come too.
    bool declined = false;            ///< Not all ranks have come to a proposal.
  };

  Coordinator(Context& context, UnitRegistry& units, ShardWrites& writes, RowExchange& rows)
      : context_(&context),
        units_(&units),
        writes_(&writes),
        rows_(&rows),
        channel_(context.channel()) {}

  /// Returns when the event has happened or all ranks have dropped its unit, or else with how the
  /// ranks' writes differ.
  std::optional<Disagreement> require(Event event);
  [[nodiscard]] bool repeats(Event event) const { return scheduler_.repeats(event); }

  /// Serves the other ranks until all have come to a meeting. They agree if their purposes are the
  /// same text. Its first line completes "rank 0 is ...", and the rest gives details.
  ///
  /// If not all come to a proposal, the others wait while it is declined, and serve its payload as
  /// a `RowRequest` if it has one.
  Outcome meet(const std::string& purpose, const Message& payload, MeetingKind kind);

  // All ranks use these two alike, straight after the same meeting.
  Residency& residency() { return scheduler_.residency(); }
  void release_all(bool end_of_backward);

  /// Whether anything may have been gathered since `release_all`. All ranks give the same answer.
  [[nodiscard]] bool may_hold_copies() const { return may_hold_copies_; }

  /// Set inside a `FixedRoute` scope.
  [[nodiscard]] std::optional<VoteReplay>& replay() { return replay_; }

  [[nodiscard]] std::int64_t votes() const { return votes_; }

 private:
  struct Vote;

  Vote vote(std::optional<Event> want, std::uint64_t purpose, const Message& payload,
            MeetingKind kind);
  Message ballot(std::optional<Event> want, std::uint64_t purpose, MeetingKind kind);
  std::vector<Message> exchange_ballots(Message& own, bool meets);
  bool decline(const std::vector<Message>& messages, const Vote& vote);
  std::vector<EventLog> exchange_logs(const EventLog& own);
  void perform();

  Context* context_;
  UnitRegistry* units_;
  ShardWrites* writes_;
  RowExchange* rows_;
  ControlChannel channel_;
  Scheduler scheduler_;
  Actions actions_;
  std::optional<VoteReplay> replay_;
  bool may_hold_copies_ = false;
  bool has_just_met_ = true;
  std::int64_t votes_ = 0;
};

}  // namespace fsdp::detail

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "comm/control.h"
#include "runtime/tracer.h"
#include "schedule/scheduler.h"

namespace fsdp::detail {

/// Runs the scheduler on real ranks: it carries the votes and has the actions performed. Used under
/// the engine's lock.
class Coordinator {
 public:
  class Host {
   public:
    virtual ~Host() = default;
    virtual void perform(Action action) = 0;

    /// See `Ballot::mode`.
    [[nodiscard]] virtual std::uint64_t mode() const = 0;

    /// For the message if the ranks disagree.
    [[nodiscard]] virtual std::string whereabouts() const = 0;

    /// One more rank has dropped the unit. Returns whether all have.
    virtual bool note_dropped(UnitId unit) = 0;

    /// All ranks have dropped the unit. It is in no route.
    virtual void retire(UnitId unit) = 0;

    /// Before each vote. See `WriteLog::digests`.
    virtual std::pair<std::uint64_t, std::uint64_t> digest_writes(bool meets) = 0;
    /// After one at which they were compared. If they differ, it returns how.
    virtual std::optional<std::string> settle_writes(bool differ, bool all_meet) = 0;

    /// All ranks answer the request of a proposal, which `is_own` if this rank made it.
    virtual void serve(const Message& request, bool is_own) = 0;
  };

  /// The purpose of a rank that has only the others left to serve. It disagrees with none.
  static constexpr const char* kJoined = "serving the others at the end of fsdp::join";

  /// One of these.
  struct Outcome {
    std::vector<Message> payloads{};            ///< By rank.
    std::optional<std::string> disagreement{};  ///< How the ranks' purposes differ.
    bool summons = false;   ///< Some ranks have joined, and the others need them at a meeting.
    bool declined = false;  ///< Not all ranks have come to a proposal.
  };

  Coordinator(Host& host, Tracer& tracer, ControlChannel control)
      : host_(&host), tracer_(&tracer), control_(std::move(control)) {}

  /// Returns when the event has happened or its unit was retired, or else with how the ranks'
  /// writes differ.
  std::optional<std::string> require(Event event);
  [[nodiscard]] bool repeats(Event event) const { return scheduler_.repeats(event); }

  /// Serves the other ranks until all have come to a meeting. They agree if their purposes are the
  /// same text. Its first line completes "rank 0 is ...", and the rest gives details.
  ///
  /// A *proposal* is a meeting that a rank can do without. If not all come to it, the others wait
  /// while it is declined, and serve its payload as a request if it has one.
  Outcome meet(const std::string& purpose, const Message& payload, bool proposes = false);

  // All ranks use these two alike, straight after the same meeting.
  Residency& residency() { return scheduler_.residency(); }
  void release_all(bool end_of_backward);

  /// Whether anything may have been gathered since `release_all`. All ranks give the same answer.
  [[nodiscard]] bool may_hold_copies() const { return may_hold_copies_; }

  /// The next vote tells the others.
  void report_dropped(UnitId unit) { dropped_.push_back(unit); }

  [[nodiscard]] const ControlChannel& control() const { return control_; }
  [[nodiscard]] std::int64_t votes() const { return votes_; }

 private:
  struct Vote;

  Vote vote(std::optional<Event> want, std::uint64_t purpose, const Message& payload,
            bool proposes);
  bool decline(const std::vector<Message>& messages, const Vote& vote);
  std::vector<Trace> exchange_traces(const Trace& own);
  void perform();

  Host* host_;
  Tracer* tracer_;
  ControlChannel control_;
  Scheduler scheduler_;
  Actions actions_;
  Message dropped_;
  bool may_hold_copies_ = false;
  std::int64_t votes_ = 0;
};

}  // namespace fsdp::detail

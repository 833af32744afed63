#pragma once

// Turns one rank's events into actions that are the same, in the same order, on every rank. It is
// plain logic: the caller runs the actions and carries the ballots.
//
// Ranks walk an agreed *route*. One that needs something which the route lacks walks it to the end
// and calls a *vote*; the others join when they reach a need of their own, or a *meeting* such as
// the end of backward. Each vote sets the next route. Between two *cuts* every rank records its
// log, and the merged logs become the route that is expected the next time.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <unordered_set>
#include <vector>

#include "schedule/event.h"
#include "schedule/residency.h"
#include "schedule/route.h"
#include "schedule/route_book.h"

namespace fsdp::detail {

struct Ballot {
  std::optional<Event> want;  ///< Empty for a rank that waits at a meeting.
  std::uint64_t log_hash = 0;

  /// Names the settings that shape a step, so that steps under `no_sync` have routes of their own.
  std::uint64_t mode = 0;
};

class Scheduler {
 public:
  /// A log holds this many events, and `kEventsPerUnit` more for each unit. That bounds it in loops
  /// that never reach a meeting.
  static constexpr std::size_t kMaxEvents = std::size_t{1} << 14U;
  static constexpr std::size_t kEventsPerUnit = 16;

  /// Fetches the ranks' logs, in the same order on each. All ranks call it at the same vote, or
  /// none does.
  using ExchangeLogs = std::function<std::vector<EventLog>(const EventLog& own)>;

  // All ranks make the same changes through these two, at the same vote, when the route has been
  // walked.
  Residency& residency() { return residency_; }
  void remove_unit(UnitId unit, Actions& actions);

  /// Walks the route up to the event. After a use, the unit is resident. Returns false if the event
  /// needs a vote; the route has then been walked to its end.
  [[nodiscard]] bool request(Event event, Actions& actions);

  /// Whether it is the use that was requested last, so that a request would do nothing.
  [[nodiscard]] bool repeats(Event event) const { return event == last_use_; }

  /// Walks the rest of the route, as a rank must before it votes.
  void play_out(Actions& actions);

  [[nodiscard]] Ballot ballot(std::optional<Event> want) const;

  /// Sets the next route, which holds every want. Returns true if no rank wanted anything.
  bool tally(std::span<const Ballot> ballots, const ExchangeLogs& exchange);

 private:
  struct Recording {
    std::uint64_t opening = 0;
    bool inference = false;
    std::size_t steps = 0;
    std::unordered_set<UnitId> walked{};
    // Only these differ between ranks.
    EventLog log{};
    std::uint64_t log_hash = 1;
  };

  [[nodiscard]] std::size_t max_events() const {
    return kMaxEvents + (kEventsPerUnit * residency_.units());
  }
  void step(Actions& actions);
  void record(Event event);
  [[nodiscard]] bool starts_anew(const Recording& recording, const EventLog& wants,
                                 std::uint64_t opening) const;
  void cut(std::span<const Ballot> ballots, const ExchangeLogs& exchange);
  std::shared_ptr<const Route> open(const EventLog& wants, std::uint64_t opening);

  Residency residency_;
  RouteBook book_;
  std::shared_ptr<const Route> route_ = std::make_shared<const Route>();
  std::size_t cursor_ = 0;
  std::optional<Recording> recording_;
  std::optional<Event> last_use_;
};

}  // namespace fsdp::detail

#pragma once

#include <cstddef>
#include <limits>
#include <span>
#include <unordered_map>
#include <vector>

#include "schedule/event.h"

namespace fsdp::detail {

/// A list of events that all ranks have agreed to walk, each of them to its end.
class Route {
 public:
  static constexpr std::size_t kNever = std::numeric_limits<std::size_t>::max();

  explicit Route(EventLog events = {});

  [[nodiscard]] const EventLog& events() const { return events_; }

  /// The first position at or after `from` that holds the event, or kNever.
  [[nodiscard]] std::size_t find(Event event, std::size_t from) const;

  /// The first position at or after `from` that uses the unit, or kNever.
  [[nodiscard]] std::size_t next_use(UnitId unit, std::size_t from) const;

  /// The first position of a use in backward, or kNever.
  [[nodiscard]] std::size_t first_backward() const { return first_backward_; }

 private:
  [[nodiscard]] std::span<const std::size_t> positions_of(UnitId unit, std::size_t from) const;

  EventLog events_;
  std::size_t first_backward_ = kNever;
  std::unordered_map<UnitId, std::vector<std::size_t>> positions_;
};

/// A short list that holds each log as a subsequence, so that no rank that repeats its log has
/// to vote on the way.
EventLog merge_logs(std::span<const EventLog> logs);

}  // namespace fsdp::detail

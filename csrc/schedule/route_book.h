#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <utility>

#include "schedule/route.h"

namespace fsdp::detail {

/// The routes learned so far, and which of them to expect next.
///
/// A route's *opening* names the events that the ranks wanted at its first vote. Its *fingerprint*
/// names the logs that it was merged from. Programs that alternate between steps with the same
/// opening (a GAN) are told apart by the route that came before.
///
/// A miss is costly: the ranks play the route out and then vote for each event. So where the path
/// keeps changing (experts, stochastic depth), the book offers a *wide* route that holds all the
/// recent ones, until it would have guessed right a few times.
class RouteBook {
 public:
  [[nodiscard]] bool has(std::uint64_t fingerprint) const { return routes_.contains(fingerprint); }

  /// The route expected after the last one noted, or null.
  [[nodiscard]] std::shared_ptr<const Route> predict(std::uint64_t opening) const;

  void add(std::uint64_t fingerprint, EventLog events);

  /// Notes that this opening turned out to lead along this route, which the book has.
  void note(std::uint64_t opening, std::uint64_t fingerprint);

 private:
  static constexpr std::uint64_t kAnyRoute = 0;

  struct Doubt {
    int misses = 0;  // A hit takes one off.
    std::shared_ptr<const Route> wide;
  };

  [[nodiscard]] std::uint64_t guess(std::uint64_t opening) const;
  void widen(std::uint64_t opening, const std::shared_ptr<const Route>& taken);

  std::map<std::uint64_t, std::shared_ptr<const Route>> routes_;
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::uint64_t> next_;  // By previous, opening.
  std::map<std::uint64_t, Doubt> doubts_;                                  // By opening.
  std::uint64_t previous_ = kAnyRoute;
  std::size_t stored_events_ = 0;
};

}  // namespace fsdp::detail

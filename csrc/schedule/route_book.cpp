#include "schedule/route_book.h"

#include <algorithm>
#include <array>

namespace fsdp::detail {
namespace {

// A program whose path changes at every step fills the book, which then starts again.
constexpr std::size_t kMaxRoutes = 256;
constexpr std::size_t kMaxStoredEvents = std::size_t{1} << 18U;

// Alternating steps miss twice while they are learned.
constexpr int kMissesToWiden = 3;
constexpr int kMaxMisses = 5;

// A wide route starts again once it is this many times as long as what a step needed.
constexpr std::size_t kMaxWidth = 4;
constexpr std::size_t kMaxDoubts = 64;

}  // namespace

std::uint64_t RouteBook::guess(std::uint64_t opening) const {
  for (const std::uint64_t previous : {previous_, kAnyRoute}) {
    if (const auto next = next_.find({previous, opening}); next != next_.end()) {
      return next->second;
    }
  }
  return kAnyRoute;
}

std::shared_ptr<const Route> RouteBook::predict(std::uint64_t opening) const {
  if (const auto doubt = doubts_.find(opening);
      doubt != doubts_.end() && doubt->second.misses >= kMissesToWiden) {
    return doubt->second.wide;
  }
  const std::uint64_t fingerprint = guess(opening);
  return fingerprint == kAnyRoute ? nullptr : routes_.at(fingerprint);
}

void RouteBook::add(std::uint64_t fingerprint, EventLog events) {
  if (routes_.size() >= kMaxRoutes || stored_events_ >= kMaxStoredEvents) {
    routes_.clear();
    next_.clear();
    stored_events_ = 0;
  }
  stored_events_ += events.size();
  routes_[fingerprint] = std::make_shared<const Route>(std::move(events));
}

void RouteBook::note(std::uint64_t opening, std::uint64_t fingerprint) {
  if (const std::uint64_t guessed = guess(opening); guessed == fingerprint) {
    if (const auto doubt = doubts_.find(opening);
        doubt != doubts_.end() && --doubt->second.misses == 0) {
      doubts_.erase(doubt);
    }
  } else if (guessed != kAnyRoute) {
    widen(opening, routes_.at(fingerprint));
  }
  next_[{previous_, opening}] = fingerprint;
  next_[{kAnyRoute, opening}] = fingerprint;
  previous_ = fingerprint;
}

void RouteBook::widen(std::uint64_t opening, const std::shared_ptr<const Route>& taken) {
  if (doubts_.size() >= kMaxDoubts && !doubts_.contains(opening)) {
    doubts_.clear();
  }
  Doubt& doubt = doubts_[opening];
  doubt.misses = std::min(doubt.misses + 1, kMaxMisses);
  const auto wide = std::make_shared<const Route>(
      merge_logs(std::array{doubt.wide ? doubt.wide->events() : EventLog(), taken->events()}));
  doubt.wide = wide->events().size() <= kMaxWidth * taken->events().size() ? wide : taken;
}

}  // namespace fsdp::detail

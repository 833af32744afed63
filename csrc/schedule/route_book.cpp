#include "schedule/route_book.h"

namespace fsdp::detail {
namespace {

// A program whose path changes at every step fills the book, which then starts again.
constexpr std::size_t kMaxRoutes = 256;
constexpr std::size_t kMaxStoredEvents = std::size_t{1} << 18U;

}  // namespace

std::shared_ptr<const Route> RouteBook::predict(std::uint64_t opening) const {
  for (const std::uint64_t previous : {previous_, kAnyRoute}) {
    if (const auto next = next_.find({previous, opening}); next != next_.end()) {
      return routes_.at(next->second);
    }
  }
  return nullptr;
}

void RouteBook::add(std::uint64_t fingerprint, Trace events) {
  if (routes_.size() >= kMaxRoutes || stored_events_ >= kMaxStoredEvents) {
    *this = {};
  }
  stored_events_ += events.size();
  routes_[fingerprint] = std::make_shared<const Route>(std::move(events));
}

void RouteBook::note(std::uint64_t opening, std::uint64_t fingerprint) {
  next_[{previous_, opening}] = fingerprint;
  next_[{kAnyRoute, opening}] = fingerprint;
  previous_ = fingerprint;
}

}  // namespace fsdp::detail

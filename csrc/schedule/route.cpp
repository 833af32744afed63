#include "schedule/route.h"

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <tuple>
#include <utility>

namespace fsdp::detail {
namespace {

// Bounds the alignment table to 32 MiB. Longer differences are put one after the other.
constexpr std::size_t kMaxTableCells = std::size_t{1} << 24U;

bool is_subsequence(const EventLog& part, const EventLog& whole) {
  auto next = part.begin();
  for (const Event& event : whole) {
    if (next != part.end() && *next == event) {
      ++next;
    }
  }
  return next == part.end();
}

// `gain` is how many more events the logs can share if `a` goes first. Where that leaves the
// order open, the units' numbers decide, which mostly follow the forward. So the result is likely
// to also hold a path that mixes the two.
bool goes_first(Event a, Event b, int gain) {
  const auto place = [](Event event) {
    const bool backward = event.need > Need::Forward;
    return std::tuple(backward, backward ? -event.unit : event.unit, event.need);
  };
  return gain == 0 ? place(a) <= place(b) : gain > 0;
}

// Appends a shortest common supersequence, found from the longest common subsequence.
void append_aligned(std::span<const Event> a, std::span<const Event> b, EventLog& out) {
  std::size_t i = 0;
  std::size_t j = 0;
  if (a.size() * b.size() <= kMaxTableCells) {
    std::vector<std::uint16_t> table((a.size() + 1) * (b.size() + 1));
    const auto common = [&](std::size_t x, std::size_t y) -> std::uint16_t& {
      return table[(x * (b.size() + 1)) + y];
    };
    for (std::size_t x = a.size(); x-- > 0;) {
      for (std::size_t y = b.size(); y-- > 0;) {
        common(x, y) = a[x] == b[y] ? static_cast<std::uint16_t>(common(x + 1, y + 1) + 1)
                                    : std::max(common(x + 1, y), common(x, y + 1));
      }
    }
    while (i < a.size() && j < b.size()) {
      if (a[i] == b[j]) {
        out.push_back(a[i++]);
        ++j;
      } else {
        const int gain = common(i + 1, j) - common(i, j + 1);
        out.push_back(goes_first(a[i], b[j], gain) ? a[i++] : b[j++]);
      }
    }
  }
  std::ranges::copy(a.subspan(i), std::back_inserter(out));
  std::ranges::copy(b.subspan(j), std::back_inserter(out));
}

EventLog merge_pair(const EventLog& a, const EventLog& b) {
  const auto [a_from, b_from] = std::ranges::mismatch(a, b);
  const auto [a_to, b_to] = std::mismatch(a.rbegin(), std::make_reverse_iterator(a_from),
                                          b.rbegin(), std::make_reverse_iterator(b_from));
  EventLog merged(a.begin(), a_from);
  append_aligned({a_from, a_to.base()}, {b_from, b_to.base()}, merged);
  merged.insert(merged.end(), a_to.base(), a.end());
  return merged;
}

}  // namespace

Route::Route(EventLog events) : events_(std::move(events)) {
  for (std::size_t position = 0; position < events_.size(); ++position) {
    positions_[events_[position].unit].push_back(position);
    if (events_[position].need == Need::Backward) {
      first_backward_ = std::min(first_backward_, position);
    }
  }
}

std::span<const std::size_t> Route::positions_of(UnitId unit, std::size_t from) const {
  const auto found = positions_.find(unit);
  if (found == positions_.end()) {
    return {};
  }
  return {std::ranges::lower_bound(found->second, from), found->second.end()};
}

std::size_t Route::find(Event event, std::size_t from) const {
  for (const std::size_t position : positions_of(event.unit, from)) {
    if (events_[position] == event) {
      return position;
    }
  }
  return kNever;
}

std::size_t Route::next_use(UnitId unit, std::size_t from) const {
  for (const std::size_t position : positions_of(unit, from)) {
    if (events_[position].is_use()) {
      return position;
    }
  }
  return kNever;
}

EventLog merge_logs(std::span<const EventLog> logs) {
  EventLog merged;
  for (const EventLog& log : logs) {
    if (!is_subsequence(log, merged)) {
      merged = merge_pair(merged, log);
    }
  }
  return merged;
}

}  // namespace fsdp::detail

#include "comm/health/gossip.h"

#include <algorithm>

#include "support/neighbours.h"

namespace fsdp::detail {
namespace {

// After this long without a report, a neighbour counts as silent.
constexpr Gossip::Duration kSilence = 4 * Gossip::kPeriod;

// A hop takes up to a period, and there are about 7 of them among 16,384 ranks.
constexpr Gossip::Duration kRumourLife = 20 * Gossip::kPeriod;

}  // namespace

Gossip::Gossip(int rank, int size, Duration timeout)
    : rank_(rank), timeout_(timeout), spreads_(size > kFullyLinkedRanks) {
  for (const int neighbour : neighbours_of(rank, size)) {
    neighbours_[neighbour] = {};
  }
}

void Gossip::share(int neighbour, std::shared_ptr<const Report> report) {
  neighbours_.at(neighbour).shared_report = std::move(report);
}

void Gossip::let_pass(Duration time) {
  now_ += time;
  std::erase_if(others_, [&](const auto& entry) {
    const Peer& peer = entry.second;
    return peer.report && peer.report->fate == Fate::Alive && now_ - peer.heard_at > kRumourLife;
  });
}

void Gossip::hear(const Report& report) {
  const bool is_alive = report.fate == Fate::Alive;
  const bool is_neighbour = neighbours_.contains(report.rank);
  if (report.rank == rank_ || (is_neighbour && is_alive && report.age_ms > 0)) {
    return;
  }
  Peer& peer = (is_neighbour ? neighbours_ : others_)[report.rank];
  const Duration vouched_at = now_ - Duration(report.age_ms);
  if (peer.report &&
      (peer.report->fate != Fate::Alive || (is_alive && vouched_at < peer.heard_at))) {
    return;
  }
  peer.report = report;
  peer.heard_at = vouched_at;
  if (!is_alive && report.fate != Fate::Left) {
    bad_news_at_ = bad_news_at_.value_or(now_);
    is_urgent_ |= report.fate != Fate::GaveUp && !std::exchange(knows_a_culprit_, true) && spreads_;
  }
}

// A link that never carried a report may have met a firewall, and says nothing of the rank.
void Gossip::lose(int neighbour) {
  if (const auto found = neighbours_.find(neighbour); found != neighbours_.end()) {
    if (const Peer& peer = found->second; peer.report) {
      Report last = peer.shared_report ? *peer.shared_report : *peer.report;
      last.fate = last.fate == Fate::Alive ? Fate::Died : last.fate;
      hear(last);
    }
  }
}

Sighting Gossip::sighting_of(const Peer& peer) const {
  if (!peer.report || peer.report->fate != Fate::Alive) {
    return {.report = peer.report};
  }
  const Duration silence =
      peer.report->age_ms > 0 ? Duration(peer.report->silent_ms) : now_ - peer.heard_at;
  if (silence < kSilence) {
    return {.report = peer.report};
  }
  return {.report = peer.shared_report ? *peer.shared_report : *peer.report, .silence = silence};
}

Sightings Gossip::sightings() const {
  Sightings ranks;
  for (const auto* const peers : {&neighbours_, &others_}) {
    for (const auto& [rank, peer] : *peers) {
      ranks[rank] = sighting_of(peer);
    }
  }
  return ranks;
}

std::vector<Report> Gossip::rumours() const {
  Sightings suspects = spreads_ ? sightings() : Sightings();
  std::erase_if(suspects, [&](const auto& entry) {
    const std::optional<Report>& report = entry.second.report;
    const bool keeps_others_waiting = report && report->fate == Fate::Alive && !report->waiting &&
                                      Duration(report->still_ms) >= timeout_ / 2;
    return !is_culprit(entry.second) && !keeps_others_waiting;
  });
  std::vector<int> order = by_suspicion(suspects);
  order.resize(std::min(order.size(), kMaxNamedRanks));
  std::vector<Report> reports;
  for (const int rank : order) {
    const Sighting& sighting = suspects.at(rank);
    const auto other = others_.find(rank);
    Report& report = reports.emplace_back(sighting.report.value_or(Report()));
    // It ages with every hop, however quick, so that it can't go round for ever.
    report.age_ms = 1 + (other == others_.end() ? 0 : (now_ - other->second.heard_at).count());
    report.silent_ms = sighting.silence.value_or(Duration()).count();
  }
  return reports;
}

}  // namespace fsdp::detail

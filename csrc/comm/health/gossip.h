#pragma once

// What one rank knows of the others. It is plain logic: the watch brings the reports and the time.
//
// A rank hears only from its neighbours. So each also passes on the reports of the few ranks that
// it would name in a diagnosis, as *rumours*. One about a rank that is still alive fades, unless
// that rank's neighbours keep repeating it.

#include <chrono>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "comm/health/diagnosis.h"

namespace fsdp::detail {

class Gossip {
 public:
  using Duration = std::chrono::milliseconds;

  /// How often a rank reports.
  static constexpr Duration kPeriod{200};

  Gossip(int rank, int size, Duration timeout);

  /// A neighbour on this host shows its latest report there.
  void share(int neighbour, std::shared_ptr<const Report> report);

  [[nodiscard]] Duration now() const { return now_; }
  void let_pass(Duration time);

  void hear(const Report& report);
  /// The link to the neighbour has closed.
  void lose(int neighbour);

  /// What to send after this rank's own report.
  [[nodiscard]] std::vector<Report> rumours() const;
  /// True once, when the first rank is known to have gone. That must not wait for the next period.
  bool take_urgency() { return std::exchange(is_urgent_, false); }

  /// When this rank first heard that one has stopped, other than by leaving in order.
  [[nodiscard]] std::optional<Duration> bad_news_at() const { return bad_news_at_; }
  [[nodiscard]] Sightings sightings() const;

 private:
  struct Peer {
    std::optional<Report> report{};
    Duration heard_at{};
    std::shared_ptr<const Report> shared_report{};
  };

  [[nodiscard]] Sighting sighting_of(const Peer& peer) const;

  int rank_;
  Duration timeout_;
  bool spreads_;  // Whether any rank is not this one's neighbour.
  std::map<int, Peer> neighbours_;
  std::map<int, Peer> others_;
  Duration now_{};
  std::optional<Duration> bad_news_at_;
  bool knows_a_culprit_ = false;
  bool is_urgent_ = false;
};

}  // namespace fsdp::detail

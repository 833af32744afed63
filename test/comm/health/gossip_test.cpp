#include "comm/health/gossip.h"

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <set>
#include <string>

#include "support/neighbours.h"

namespace fsdp::detail {
namespace {

constexpr std::chrono::seconds kTimeout(20);

// In each period, every rank that isn't mute reports to its neighbours.
struct Hearsay {
  explicit Hearsay(int size) : own(size) {
    for (int rank = 0; rank < size; ++rank) {
      ranks.emplace_back(rank, size, kTimeout);
      links.push_back(neighbours_of(rank, size));
      own[rank].rank = rank;
      own[rank].waiting = true;
    }
    run(1);
  }

  void run(int periods) {
    for (int period = 0; period < periods; ++period) {
      std::vector<std::vector<Report>> sent(ranks.size());
      for (int rank = 0; rank < std::ssize(ranks); ++rank) {
        ranks[rank].let_pass(Gossip::kPeriod);
        if (!mute.contains(rank)) {
          sent[rank] = ranks[rank].rumours();
          sent[rank].push_back(own[rank]);
        }
      }
      for (int rank = 0; rank < std::ssize(ranks); ++rank) {
        for (const int neighbour : links[rank]) {
          std::ranges::for_each(sent[neighbour], [&](const Report& r) { ranks[rank].hear(r); });
        }
      }
    }
  }

  [[nodiscard]] std::ptrdiff_t ranks_that_begin_with(const std::string& words) const {
    return std::ranges::count_if(
        ranks, [&](const Gossip& each) { return diagnose(each.sightings()).starts_with(words); });
  }

  std::vector<Gossip> ranks;
  std::vector<std::vector<int>> links;
  std::vector<Report> own;
  std::set<int> mute;
};

TEST_CASE("ranks are neighbours both ways, and have few") {
  for (const int size : {1, 2, 7, 32, 33, 100, 16'384}) {
    for (const int rank : {0, size / 3, size - 1}) {
      const std::vector<int> neighbours = neighbours_of(rank, size);
      REQUIRE(std::ssize(neighbours) <= 31);
      REQUIRE((size > kFullyLinkedRanks || std::ssize(neighbours) == size - 1));
      for (const int other : neighbours) {
        REQUIRE(std::ranges::binary_search(neighbours_of(other, size), rank));
      }
    }
  }
}

TEST_CASE("every rank hears of a host that has died, and the first news can't wait") {
  Hearsay job(GENERATE(33, 150));
  for (int victim = 16; victim < 24; ++victim) {
    job.mute.insert(victim);
    std::ranges::for_each(job.ranks, [&](Gossip& each) { each.lose(victim); });
  }
  REQUIRE(job.ranks[15].take_urgency());
  REQUIRE_FALSE(job.ranks[15].take_urgency());
  job.run(5);
  REQUIRE(job.ranks_that_begin_with("rank 16 has died") == std::ssize(job.ranks) - 1);
  REQUIRE(std::ranges::all_of(job.ranks, [](const Gossip& g) { return !!g.bad_news_at(); }));
}

TEST_CASE("every rank hears of one that is frozen or busy, and forgets it when it goes on") {
  Hearsay job(101);
  const bool is_frozen = GENERATE(false, true);
  const std::string words = is_frozen ? "rank 40 has been silent" : "rank 40 has been busy";
  if (is_frozen) {
    job.mute.insert(40);
  } else {
    job.own[40].waiting = false;
    job.own[40].still_ms = std::chrono::milliseconds(kTimeout).count();
  }
  job.run(10);
  REQUIRE(job.ranks_that_begin_with(words) == 100);
  job.run(25);
  REQUIRE(job.ranks_that_begin_with(words) == 100);

  job.mute.clear();
  job.own[40].waiting = true;
  job.run(25);
  REQUIRE(job.ranks_that_begin_with(words) == 0);
  REQUIRE(std::ranges::all_of(job.ranks, [](const Gossip& g) { return g.rumours().empty(); }));
  REQUIRE(std::ranges::none_of(job.ranks, [](const Gossip& g) { return !!g.bad_news_at(); }));
}

}  // namespace
}  // namespace fsdp::detail
